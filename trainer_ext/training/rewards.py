"""Say which reward function failed, and on which row."""

from collections.abc import Callable
from typing import Any

from datasets import Dataset
from torch import nn
from trl.trainer.utils import is_async_callable

from ..messages import RewardError


def guarded(function: Any, name: str, dataset: Any) -> Callable[..., Any]:
    """On a failure, the function is called again row by row to find the first one that fails."""

    def call(**columns: Any) -> Any:
        try:
            return function(**columns)
        except Exception as error:
            for index in range(len(columns["prompts"])):
                try:
                    function(**_row(columns, index))
                except Exception:
                    raise _failure(name, error, columns, index, dataset) from error
            raise _failure(name, error, columns, None, dataset) from error

    async def call_async(**columns: Any) -> Any:
        try:
            return await function(**columns)
        except Exception as error:
            for index in range(len(columns["prompts"])):
                try:
                    await function(**_row(columns, index))
                except Exception:
                    raise _failure(name, error, columns, index, dataset) from error
            raise _failure(name, error, columns, None, dataset) from error

    return function if isinstance(function, nn.Module) else call_async if is_async_callable(function) else call


def _row(columns: dict[str, Any], index: int) -> dict[str, Any]:
    return {name: value[index : index + 1] if isinstance(value, list) else value for name, value in columns.items()}


def _failure(name: str, error: Exception, columns: dict[str, Any], index: int | None, dataset: Any) -> RewardError:
    where = "on the batch, though on no row alone"
    if index is not None:
        prompt, completion = columns["prompts"][index], columns["completions"][index]
        prompts = dataset["prompt"] if isinstance(dataset, Dataset) and "prompt" in dataset.column_names else ()
        number = next((number for number, other in enumerate(prompts, 1) if other == prompt), None)
        place = f"row {number} of the data set" if number else f"row {index + 1} of the batch"
        where = f"on {place} (prompt {prompt!r:.200}, completion {completion!r:.200})"
    return RewardError(f"The reward function {name} raised {error!r} {where}.")
