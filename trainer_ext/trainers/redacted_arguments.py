"""Keep the secrets in a trainer's arguments out of saved files and experiment trackers."""

import copy
from dataclasses import fields
from typing import Any

from transformers import TrainerControl, TrainerState, TrainingArguments
from transformers.integrations.integration_utils import INTEGRATION_TO_CALLBACK
from transformers.trainer_callback import CallbackHandler

from ..redaction import is_secret, redact

TRACKERS = tuple(INTEGRATION_TO_CALLBACK.values())


def redacted_arguments(args: TrainingArguments) -> TrainingArguments:
    """Return a shallow copy of `args` that holds no secret."""
    clean = copy.copy(args)
    for field in fields(args):
        value = getattr(args, field.name, None)
        setattr(clean, field.name, None if is_secret(field.name, value) else redact(value))
    return clean


class RedactingCallbackHandler(CallbackHandler):
    """Gives the trackers of `report_to`, which upload their arguments, redacted ones. Other callbacks get the real."""

    def __init__(self, handler: CallbackHandler) -> None:
        self.__dict__.update(vars(handler))

    def call_event(
        self, event: str, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> TrainerControl:
        names = ("model", "processing_class", "optimizer", "lr_scheduler", "train_dataloader", "eval_dataloader")
        for callback in self.callbacks:
            shown = redacted_arguments(args) if isinstance(callback, TRACKERS) else args
            objects = {name: getattr(self, name) for name in names}
            result = getattr(callback, event)(shown, state, control, **objects, **kwargs)
            if result is not None:
                control = result
        return control
