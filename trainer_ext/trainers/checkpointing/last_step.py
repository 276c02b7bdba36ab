"""Remember the last whole optimizer step, so that a run can be saved as of that step whenever it ends."""

from contextlib import ExitStack
from typing import Any

from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle
from transformers import Trainer, TrainerCallback

from .data_position import is_evaluation
from .rng import RNGState
from .signals import other_handlers_deferred


class StepSnapshot:
    """Captures what a step changes before it reaches the optimizer: the generators, and the trainer's `attributes`."""

    def __init__(self, trainer: Trainer, attributes: tuple[str, ...]) -> None:
        self._rng = RNGState(trainer.args.device)
        self._attributes = {name: getattr(trainer, name) for name in attributes}
        self._logs = len(trainer.state.log_history)
        self._tokens_seen = trainer.state.num_input_tokens_seen

    def restore(self, trainer: Trainer) -> None:
        self._rng.restore()
        for name, value in self._attributes.items():
            setattr(trainer, name, value)
        trainer.model.zero_grad(set_to_none=True)
        trainer.state.num_input_tokens_seen = self._tokens_seen
        trainer.control.should_training_stop = False
        # An evaluation that was cut short is run again by the resume.
        history = trainer.state.log_history
        history[self._logs :] = [entry for entry in history[self._logs :] if not is_evaluation(entry)]


class LastWholeStep(TrainerCallback):
    """Keeps a `snapshot` of the last step, which is None while the weights are not those of a whole step.

    It goes first among the callbacks, so that a step is whole before another one's `on_step_end` can raise.
    """

    def __init__(self, trainer: Trainer, attributes: tuple[str, ...]) -> None:
        self.running = False
        self.snapshot: StepSnapshot | None = None
        self._trainer = trainer
        self._attributes = attributes
        self._hook: RemovableHandle | None = None
        self._updating = ExitStack()

    def __enter__(self) -> "LastWholeStep":
        self.running = True
        self._trainer.callback_handler.callbacks.insert(0, self)
        return self

    def __exit__(self, *_: object) -> None:
        self.running = False
        self.snapshot = None
        self._trainer.remove_callback(self)
        if self._hook:
            self._hook.remove()
        self._updating.close()

    def on_train_begin(self, *_: Any, optimizer: Optimizer, **__: Any) -> None:
        # `auto_find_batch_size` begins again within one call of train().
        self.snapshot = None
        if self._hook:
            self._hook.remove()
        # accelerate wraps the optimizer, once for each call of train().
        while isinstance(inner := getattr(optimizer, "optimizer", None), Optimizer):
            optimizer = inner
        self._hook = optimizer.register_step_pre_hook(self._begin_update)

    def _begin_update(self, *_: Any) -> None:
        self._updating.enter_context(other_handlers_deferred())
        self.snapshot = None

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.snapshot = StepSnapshot(self._trainer, self._attributes)
        self._updating.close()

    def refresh(self) -> None:
        """Take the snapshot again, to include what callbacks and the evaluation have done since the step."""
        if self.snapshot:
            self.snapshot = StepSnapshot(self._trainer, self._attributes)
