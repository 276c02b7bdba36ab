"""Restore the parts of a checkpoint that transformers gets wrong."""

import copy
from pathlib import Path

import torch
from torch.optim.lr_scheduler import LambdaLR, LRScheduler
from transformers import PreTrainedModel

from ...errors import InputError
from .rng import preserved_rng


def load_full_weights(model: PreTrainedModel, checkpoint: str | Path) -> None:
    """Load a checkpoint of a model that has no adapter into `model`.

    `save_pretrained` stores the experts in the family's published layout, often one by one. Only `from_pretrained`
    converts them back: `load_state_dict` would skip them.
    """
    dtype = max((weight.dtype for weight in model.parameters()), key=lambda dtype: dtype.itemsize)
    with preserved_rng(torch.device("cpu")):
        saved, report = type(model).from_pretrained(
            checkpoint, config=copy.deepcopy(model.config), dtype=dtype, use_kernels=False, output_loading_info=True
        )
    if report["missing_keys"]:
        raise InputError(f"{checkpoint} is not a checkpoint of this model: it has no {min(report['missing_keys'])}.")
    model.load_state_dict(saved.state_dict())


def reapply_schedule(scheduler: LRScheduler) -> None:
    """Set the learning rate from this run's schedule. The saved rate is 0 if `max_steps` was reached and is raised."""
    if isinstance(scheduler, LambdaLR):
        groups = scheduler.optimizer.param_groups
        for group, base, factor in zip(groups, scheduler.base_lrs, scheduler.lr_lambdas, strict=True):
            group["lr"] = base * factor(scheduler.last_epoch)
        scheduler._last_lr = [group["lr"] for group in groups]
