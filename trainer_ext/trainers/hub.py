"""Push to the Hub from a list of the files that may go. `output_dir` also holds prompts, recipes and users' files."""

import glob
import shutil
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from torch import nn
from transformers import TrainingArguments
from transformers.utils import hf_api

from .checkpointing.checkpoint_files import STATE_FILES
from .checkpointing.model_files import MODEL_CARD, matching, model_files


def upload_model(folder: Path, model: nn.Module, with_state: bool = False, **options: Any) -> Any:
    """Upload the model's own files in `folder`, and `with_state` those that a resume needs.

    `options` are `upload_folder`'s, and so is the result.
    """
    files = model_files(folder, model) + matching(folder, [MODEL_CARD, *(STATE_FILES if with_state else ())])
    allowed = [glob.escape(path.relative_to(folder).as_posix()) for path in files]
    return hf_api().upload_folder(folder_path=str(folder), allow_patterns=allowed, **options)


def card_arguments(args: TrainingArguments, model: nn.Module, given: dict[str, Any]) -> dict[str, Any]:
    """Return `create_model_card`'s arguments: the `given` ones, with the model's name and its own tags."""
    tags = given.get("tags") or []
    tags = [tags] if isinstance(tags, str) else tags
    return {
        **given,
        "model_name": given.get("model_name") or Path(args.hub_model_id or args.output_dir).name,
        "tags": list(dict.fromkeys([*tags, *(getattr(model, "model_tags", None) or ())])),
    }


def _copy_model(checkpoint: Path, folder: Path, model: nn.Module) -> None:
    """Copy a checkpoint's model to `folder`, where `save_total_limit` cannot delete it during an upload."""
    for path in model_files(checkpoint, model):
        target = folder / path.relative_to(checkpoint)
        target.parent.mkdir(exist_ok=True)
        shutil.copy(path, target)


def start_uploads(checkpoint: Path, model: nn.Module, args: TrainingArguments, repo_id: str) -> list[Future[Any]]:
    """Start what `hub_strategy` asks for after a save: an upload of the model, and maybe one of the checkpoint."""
    message = f"Training in progress, step {checkpoint.name.rpartition('-')[2]}"
    options = {"repo_id": repo_id, "token": args.hub_token, "revision": args.hub_revision, "run_as_future": True}
    _copy_model(checkpoint, Path(args.output_dir), model)
    jobs = [upload_model(Path(args.output_dir), model, commit_message=message, **options)]
    if args.hub_strategy in ("checkpoint", "all_checkpoints"):
        options["path_in_repo"] = "last-checkpoint" if args.hub_strategy == "checkpoint" else checkpoint.name
        jobs.append(upload_model(checkpoint, model, True, commit_message=f"{message}, checkpoint", **options))
    return jobs
