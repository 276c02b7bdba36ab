"""Say in a model card which base was trained on, and in which weight format."""

import json
import re
from pathlib import Path

from huggingface_hub import ModelCard

from .base_record import BaseRecord

HEADING = "## Base model"
_SECTION = re.compile(rf"^{HEADING}\n.*?(?=^#|\Z)", re.MULTILINE | re.DOTALL)
# TRL's template prints these for a base and a result that have no name on the Hub.
_LINK_TO_NONE = "[None](https://huggingface.co/None)"
_TITLE_OF_NONE = "# Model Card for None\n"
_PIPELINE_OF_NONE = 'model="None"'


def describe_base_in_card(folder: Path, record: BaseRecord) -> None:
    """Add a section on the base to the card that TRL or PEFT wrote in `folder`, and mend its links."""
    path = folder / "README.md"
    card = ModelCard.load(path)
    on_hub = record.name is not None and record.path is None
    if on_hub:
        base = f"[{record.name}](https://huggingface.co/{record.name})"
    else:
        base = f"the local model {_code(Path(record.path).name)}" if record.path else "a model built in memory"
        # The Hub refuses a card whose `base_model` is not one of its models.
        card.data.base_model = None
        card.data.tags = [tag for tag in card.data.tags or () if not tag.startswith("base_model:")]
    text = _SECTION.sub("", card.text).replace(_LINK_TO_NONE, base)
    text = text.replace(_TITLE_OF_NONE, f"# Model Card for {_code(folder.absolute().name)}\n")
    text = text.replace(_PIPELINE_OF_NONE, f"model={json.dumps(folder.absolute().name)}")
    before, heading, after = text.partition("## Training procedure")
    card.content = f"---\n{card.data.to_yaml()}\n---\n{before.rstrip()}\n\n{_section(record, base)}\n{heading}{after}"
    card.save(path)


def _section(record: BaseRecord, base: str) -> str:
    lines = [HEADING, "", f"- Trained on: {base}"]
    if record.revision:
        lines.append(f"- Revision: {_code(record.revision)}")
    if record.quantized_on_load:
        lines.append(
            f"- Weight format: {record.weight_format}, quantized on load from the checkpoint's {record.dtype}."
            " `trainer_ext.load_model` quantizes it in the same way, and `trainer-ext export` writes the model as it"
            " was trained. Other loaders take the unquantized base."
        )
    else:
        lines.append(f"- Weight format: {record.dtype if record.weight_format == 'bf16' else record.weight_format}")
    if record.fp8_activations:
        lines.append("- Activations: fp8")
    if record.vocab_size:
        lines.append(f"- Vocabulary: resized to {record.vocab_size} tokens")
    if record.config_changes:
        lines.append(f"- Config changes: {_code(json.dumps(record.config_changes))}")
    return "\n".join(lines) + "\n"


def _code(text: str) -> str:
    """Return `text` as a Markdown code span, so that nothing in it is read as markup."""
    text = " ".join(text.split())
    fence = "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"
