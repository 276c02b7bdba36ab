"""The files of a checkpoint, and whether all of them are there and complete."""

import json
import re
import zipfile
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from ...errors import InputError
from .model_files import ADAPTER_WEIGHTS, FULL_WEIGHTS, matching

TRAINER_STATE = "trainer_state.json"  # transformers writes it last.
RESUME_STATE = "resume_state.json"
RESUME_STATE_VERSION = 1
REFERENCE_MODEL = "ref_model.pt"
ENTROPY_STATE = "entropy_ctrl_state.json"
# What a resume needs besides the model. GRPO's rollouts are not listed, because they hold the training prompts.
STATE_FILES = (
    TRAINER_STATE,
    RESUME_STATE,
    REFERENCE_MODEL,
    ENTROPY_STATE,
    "optimizer.pt",
    "scheduler.pt",
    "scaler.pt",
    "rng_state*.pth",
)
# A checkpoint has this prefix while the one that replaces it is written.
SUPERSEDED = "superseded-"


def checkpoints_in(folder: Path) -> list[tuple[int, Path]]:
    """Return the step and the path of each checkpoint in `folder`, complete or not, the latest first."""
    found = []
    for path in sorted(folder.glob("*checkpoint-*")):
        match = re.fullmatch(rf"(?:{SUPERSEDED})?checkpoint-([0-9]+)", path.name)
        if match and path.is_dir():
            found.append((int(match[1]), path))
    return sorted(found, key=lambda pair: -pair[0])


def read_json(path: Path) -> dict[str, Any] | None:
    """Return the contents of a JSON file, or None if it is missing or cut short."""
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError):
        return None


def step_of(checkpoint: Path) -> int:
    return json.loads((checkpoint / TRAINER_STATE).read_bytes())["global_step"]


def read_resume_state(checkpoint: Path) -> dict[str, Any]:
    """Return what this library added to a checkpoint. It is empty for one of version 0.1, or of stock TRL."""
    state = read_json(checkpoint / RESUME_STATE) or {}
    if state and state["format_version"] != RESUME_STATE_VERSION:
        raise InputError(f"{checkpoint} was saved by a newer trainer-ext. Upgrade to resume it.")
    return state


def write_resume_state(checkpoint: Path, state: dict[str, Any]) -> None:
    text = json.dumps({"format_version": RESUME_STATE_VERSION, **state})
    (checkpoint / RESUME_STATE).write_text(text, encoding="utf-8")


def find_defect(checkpoint: Path) -> str | None:
    """Return why `checkpoint` cannot be resumed, or None. Only the files' headers and indexes are read."""
    if read_json(checkpoint / TRAINER_STATE) is None:
        return f"its {TRAINER_STATE} is missing or cut short"
    weights = matching(checkpoint, [*ADAPTER_WEIGHTS, *FULL_WEIGHTS, *(f"*/{name}" for name in ADAPTER_WEIGHTS)])
    if not weights:
        return "its weights are missing"
    if not matching(checkpoint, ["optimizer.pt", "scheduler.pt"]):
        return "it has no optimizer.pt, as when `save_only_model` is set"
    paths = [*weights, checkpoint / "optimizer.pt", checkpoint / "scheduler.pt"]
    paths += matching(checkpoint, ["*.pt", "*.pth", "*.json"])
    index = read_json(checkpoint / "model.safetensors.index.json")
    if index:
        paths += [checkpoint / name for name in set(index["weight_map"].values())]
    processes = read_resume_state(checkpoint).get("processes", 0)
    if processes == 1:
        paths.append(checkpoint / "rng_state.pth")
    else:
        paths += [checkpoint / f"rng_state_{rank}.pth" for rank in range(processes)]
    broken = next((path for path in dict.fromkeys(paths) if not _is_complete(path)), None)
    return f"its {broken.relative_to(checkpoint)} is missing or cut short" if broken else None


def _is_complete(path: Path) -> bool:
    if path.suffix == ".json":
        return read_json(path) is not None
    if path.suffix != ".safetensors":
        # torch.save writes a zip file, whose index comes last.
        return zipfile.is_zipfile(path)
    try:
        with safe_open(path, "pt"):
            return True
    except (OSError, SafetensorError):
        return False
