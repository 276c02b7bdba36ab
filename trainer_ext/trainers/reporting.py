"""What the trainers add to TRL's logs: a name for each evaluation set's metrics, and safe printing of completions."""

import math
from statistics import fmean
from typing import Any

from transformers.utils import is_rich_available
from trl.trainer.utils import print_prompt_completions_sample

from ..log import printable


def move_to_named_eval_set(logs: dict[str, Any], metrics: dict[str, list[float]]) -> None:
    """Move an evaluation's `metrics` into `logs`, under the prefix of its dataset. TRL would call them all `eval_`."""
    prefix = next((key.removesuffix("_runtime") for key in logs if key.endswith("_runtime")), "eval")
    if prefix == "eval":
        return
    for name, values in metrics.items():
        known = [value for value in values if not math.isnan(value)]
        logs[f"{prefix}_{name}"] = fmean(known) if known else None
    metrics.clear()


def print_completions(table: dict[str, Any], step: int, count: int | None) -> None:
    """Print TRL's table of completions, with their control characters spelled out."""
    if is_rich_available():
        print_prompt_completions_sample(
            printable(list(table["prompt"])),
            printable(list(table["completion"])),
            table["rewards"],
            table["advantages"],
            step,
            count,
            extra=printable({name: list(column) for name, column in table["extra"].items()}),
        )
