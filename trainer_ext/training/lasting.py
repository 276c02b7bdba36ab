"""Runs that can be stopped at any moment: whole checkpoints, and one more of them on the way out."""

import json
import random
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from ..messages import InputError, RewardError, ServerError, logger
from .record import write_record

if TYPE_CHECKING:
    from transformers import Trainer
else:
    Trainer = object

STATE = "trainer_state.json"  # transformers writes it last.


def is_whole(checkpoint: Path) -> bool:
    try:
        json.loads((checkpoint / STATE).read_bytes())
    except (OSError, ValueError):
        return False
    return True


def last_whole_checkpoint(folder: Path) -> tuple[int, Path | None]:
    """Its step and path, or -1 and None."""
    named = [(path.name.partition("-")[2], path) for path in folder.glob("checkpoint-*")]
    numbered = sorted(((int(number), path) for number, path in named if number.isdecimal()), reverse=True)
    return next(((step, path) for step, path in numbered if is_whole(path)), (-1, None))


def _as_exception(number: int) -> BaseException:
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)


class Lasting(Trainer):
    """A stop is an exception, held back while the weights or a checkpoint are half changed.

    Several processes can only save together, so they hold a signal back to the end of the step and agree on it.
    """

    _held: list[BaseException] | None = None
    _after_step: dict[str, Any] | None = None
    _saved_step: int | None = None
    _signal = 0
    _memory_advice = "per_device_train_batch_size (and raise gradient_accumulation_steps), max_length or the LoRA rank"

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        checkpoint = self._checkpoint_to_resume(resume_from_checkpoint)
        self._held = self._after_step = self._saved_step = None
        self._signal = 0
        if self.args.should_save:
            write_record(self.args, self.model)
        try:
            with self._stops_as_exceptions():
                return super().train(checkpoint, *args, **kwargs)
        except (KeyboardInterrupt, SystemExit, RewardError, ServerError) as error:
            if self.args.world_size == 1 or (self._signal and not isinstance(error, Exception)):
                self._save_last_step()
            raise
        except torch.OutOfMemoryError as error:
            error.add_note(
                f"To need less memory, lower {self._memory_advice}; keep activation_checkpointing on; or set"
                " weight_format to fp8 or nvfp4. `trainer-ext doctor --model NAME` estimates what fits."
            )
            raise

    def _checkpoint_to_resume(self, wanted: Any) -> str | None:
        """Every process takes the same one, or all of them refuse."""
        if not wanted:
            return None
        if wanted is True:
            folder = Path(self.args.output_dir)
            step, wanted = last_whole_checkpoint(folder)
            found = self._seen_by_all(step)
            missing = min(found) < 0 and f"There is no whole checkpoint in {folder} to resume from."
        else:
            found = self._seen_by_all(is_whole(Path(wanted)))
            missing = 0 in found and f"{wanted} is not a whole checkpoint: its {STATE} is missing or cut short."
        if len(found) > 1:
            names = ", ".join(f"checkpoint-{step}" for step in sorted(found))
            cause = missing or f"The processes would resume from different checkpoints: {names}."
            raise InputError(f"{cause} The processes do not see the same files, and all must read the same disk.")
        if missing:
            raise InputError(missing)
        return str(wanted)

    def _seen_by_all(self, value: int) -> set[int]:
        return set(self.accelerator.gather(torch.tensor([int(value)], device=self.args.device)).tolist())

    @contextmanager
    def _stops_as_exceptions(self) -> Iterator[None]:
        def stop(number: int, _: Any) -> None:
            if self.args.world_size > 1:
                self._signal = number
            elif self._held is None:
                raise _as_exception(number)
            else:
                self._held.append(_as_exception(number))

        defaults = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: signal.SIG_DFL}
        on_main = threading.current_thread() is threading.main_thread()
        # A handler of the user's own stays in charge.
        taken = [number for number, default in defaults.items() if on_main and signal.getsignal(number) == default]
        for number in taken:
            signal.signal(number, stop)
        try:
            yield
        finally:
            for number in taken:
                signal.signal(number, defaults[number])  # type: ignore[arg-type]

    def _release_stops(self) -> None:
        held, self._held = self._held, None
        if held:
            raise held[0]

    def _get_grad_norm(self, *args: Any, **kwargs: Any) -> Any:
        self._held = []
        return super()._get_grad_norm(*args, **kwargs)

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        self._after_step = self._passing_state()
        self._release_stops()
        if self.args.world_size > 1 and (number := max(self._seen_by_all(self._signal))):
            self._signal = number
            raise _as_exception(number)
        super()._maybe_log_save_evaluate(*args, **kwargs)
        self._after_step = self._passing_state()

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        self._held = []
        folder = Path(self.args.output_dir, f"checkpoint-{self.state.global_step}")
        if self.args.should_save:
            # A checkpoint that is being written again is not whole.
            (folder / STATE).unlink(missing_ok=True)
        self.accelerator.wait_for_everyone()
        super()._save_checkpoint(*args, **kwargs)
        # Once one process has left, the launcher kills the others, even the one that is still writing.
        self.accelerator.wait_for_everyone()
        self._saved_step = self.state.global_step
        self._release_stops()

    def _save_rng_state(self, output_dir: str) -> None:
        """The last step before `STATE` is written, unless only the model is saved."""
        super()._save_rng_state(output_dir)
        self._save_own_state(Path(output_dir))
        self.accelerator.wait_for_everyone()

    def _save_own_state(self, folder: Path) -> None:
        """For what a trainer needs to resume, besides transformers' files."""

    def _passing_state(self) -> dict[str, Any]:
        """What a step changes before it reaches the optimizer."""
        device = self.args.device
        on_device = None if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)
        return {"random": (random.getstate(), np.random.get_state(), torch.get_rng_state(), on_device)}

    def _restore_passing_state(self, state: dict[str, Any]) -> None:
        python, numpy, host, on_device = state["random"]
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(host)
        if on_device is not None:
            torch.get_device_module(self.args.device).set_rng_state(on_device, self.args.device)

    def _save_last_step(self) -> None:
        folder = Path(self.args.output_dir, f"checkpoint-{self.state.global_step}")
        if self._after_step is None or self._held is not None:
            return
        self.model.zero_grad(set_to_none=True)
        self._restore_passing_state(self._after_step)
        self.control.should_training_stop = False
        # SIGKILL often follows SIGTERM, and must not find the only checkpoint half written again.
        if self._saved_step != self.state.global_step:
            with self._stops_as_exceptions():
                self._save_checkpoint(self.model, None)
        logger.warning("Stopped. The last whole step is saved in %s: resume_from_checkpoint=true goes on.", folder)
