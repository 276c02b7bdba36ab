"""Call reward functions so that a passing failure is survived, and a lasting one names the function and the row."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from datasets import Dataset
from torch import nn
from trl.trainer.utils import is_async_callable

from ..errors import RewardError
from ..log import logger
from ..redaction import redact_text


@dataclass
class _Call:
    """One call of a reward function. What it logs is kept back, because only one call's logs may reach TRL."""

    columns: dict[str, Any]
    result: Any = None
    error: BaseException | None = None
    logs: list[Callable[[], None]] = field(default_factory=list)

    def arguments(self) -> dict[str, Any]:
        loggers = {name: partial(self._log, name) for name in ("log_extra", "log_metric") if name in self.columns}
        return self.columns | loggers

    def _log(self, logger_name: str, /, *args: Any, **kwargs: Any) -> None:
        self.logs.append(partial(self.columns[logger_name], *args, **kwargs))


class RewardGuard:
    """Wraps the reward functions for one batch.

    A failure is kept in `error`, and the wrapper returns zeros. So this process still reaches TRL's gather of the
    rewards, where the others wait for it, and all can then stop together.
    """

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self.error: RewardError | None = None

    def wrap(self, function: Callable[..., Any], name: str) -> Callable[..., Any]:
        def score(**columns: Any) -> list[float | None]:
            rewards: list[float | None] = [0.0] * len(columns["prompts"])
            for call in self._calls(name, columns, rewards):
                try:
                    call.result = _listed(function(**call.arguments()))
                except Exception as error:
                    call.error = error
            return rewards

        async def score_async(**columns: Any) -> list[float | None]:
            rewards: list[float | None] = [0.0] * len(columns["prompts"])
            for call in self._calls(name, columns, rewards):
                try:
                    call.result = _listed(await function(**call.arguments()))
                # `exit()` would end the event loop's thread, and the trainer would wait for it for ever.
                except (Exception, SystemExit) as error:
                    call.error = error
            return rewards

        if isinstance(function, nn.Module):
            return function
        return score_async if is_async_callable(function) else score

    def _calls(self, name: str, columns: dict[str, Any], rewards: list[float | None]) -> Iterator[_Call]:
        """Yield the calls to make: the batch, once more if it raised, and then single rows until one raises too.

        Ends by filling in `rewards`, or by setting `error`.
        """
        if self.error:
            return
        call = _Call(columns)
        yield call
        first_error = call.error
        if first_error is not None:
            call = _Call(columns)
            yield call
        if call.error is None:
            if first_error is not None:
                shown = redact_text(repr(first_error))
                logger.warning("The reward function %s raised %s, and succeeded when it was called again.", name, shown)
            self._accept(name, call, rewards)
            return
        where = "on the batch, though on no row alone"
        for index in range(len(rewards)):
            row = _Call({key: _row_of(value, index) for key, value in columns.items()})
            yield row
            if type(row.error) is type(call.error):
                where = self._describe_row(columns, index)
                break
        self.error = RewardError(f"The reward function {name} raised {redact_text(repr(call.error))} {where}.")
        self.error.__cause__ = call.error

    def _accept(self, name: str, call: _Call, rewards: list[float | None]) -> None:
        """Copy a call's result into `rewards`, or set `error` if it is not one number or None for each completion."""
        result = call.result
        fault = None
        if not isinstance(result, list):
            fault = f"{result!r:.200}"
        elif len(result) != len(rewards):
            fault = f"{len(result)} rewards for {len(rewards)} completions"
        elif bad := [index for index, value in enumerate(result) if not _is_reward(value)]:
            fault = f"{result[bad[0]]!r:.200} {self._describe_row(call.columns, bad[0])}"
        if fault:
            self.error = RewardError(
                f"The reward function {name} returned {fault}. It must return a list with a number, or None, for each"
                " completion."
            )
            return
        rewards[:] = [None if value is None else float(value) for value in result]
        for log in call.logs:
            log()

    def _describe_row(self, columns: dict[str, Any], index: int) -> str:
        prompt = columns["prompts"][index]
        completion = columns["completions"][index]
        has_prompts = isinstance(self.dataset, Dataset) and "prompt" in self.dataset.column_names
        prompts = self.dataset["prompt"] if has_prompts else ()
        number = next((number for number, other in enumerate(prompts, 1) if other == prompt), None)
        place = f"row {number} of the dataset" if number else f"row {index + 1} of the batch"
        return f"on {place} (prompt {prompt!r:.200}, completion {completion!r:.200})"


def _listed(result: Any) -> Any:
    """Return an array, a tuple or a generator as a list, and anything else as it is."""
    is_sequence = isinstance(result, Iterable) and not isinstance(result, str | bytes | Mapping)
    return list(result) if is_sequence and getattr(result, "ndim", None) != 0 else result


def _is_reward(value: Any) -> bool:
    if isinstance(value, str | bytes):
        return False
    try:
        float(0 if value is None else value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return False
    return True


def _row_of(column: Any, index: int) -> Any:
    return column[index : index + 1] if isinstance(column, list) else column
