"""TRL's SFT trainer, on our kernels."""

import copy
from typing import Any

import trl
from datasets import Dataset
from transformers import TrainingArguments
from trl.trainer.utils import add_fused_lm_head

from .configs import SFTConfig
from .messages import InputError, logger
from .training.base import TrainerBase, bound, default_output_dir
from .training.checks import SFT_CHOICES, check_arguments, check_columns
from .update.forward import base_model


class SFTTrainer(TrainerBase, trl.SFTTrainer):
    """Takes the arguments of `trl.SFTTrainer`, with the same meaning."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        given = bound(trl.SFTTrainer.__init__, args, kwargs)
        config = given["args"] or SFTConfig(default_output_dir(given["model"], "SFT"))
        if isinstance(config, TrainingArguments) and not isinstance(config, trl.SFTConfig):
            config = SFTConfig(**{**config.to_dict(), "hub_token": config.hub_token})
        given["args"] = config
        check_arguments(config, SFT_CHOICES)
        if given["train_dataset"] is None:
            raise InputError("SFT needs a `train_dataset`.")
        forms = [{"prompt", "completion"}, {"messages"}, {config.dataset_text_field}, {"conversations"}, {"input_ids"}]
        if given["formatting_func"] or (config.dataset_kwargs or {}).get("skip_prepare_dataset"):
            forms = []
        check_columns(given["train_dataset"], "training", *forms)
        check_columns(given["eval_dataset"], "evaluation", *forms)
        self._load_and_init(trl.SFTTrainer.__init__, given)
        if config.device.type == "cpu" and self.model.dtype.itemsize == 2:
            # Most CPUs have no 16-bit matmul, and take many times longer over one than over its fp32 copy.
            outputs = ("log_probs", "entropy", "is_top1")
            add_fused_lm_head(base_model(self.model), cast_lm_head_to_fp32=True, outputs=outputs)

    def _prepare_dataset(
        self, dataset: Any, processing_class: Any, args: Any, packing: bool, formatting_func: Any, dataset_name: str
    ) -> Any:
        """TRL cuts long rows, and drops those left with no label, without a word. Here they are counted first."""
        if isinstance(dataset, Dataset) and args.max_length is not None:
            whole = copy.copy(args)
            whole.max_length, whole.shuffle_dataset = None, False
            dataset = super()._prepare_dataset(dataset, processing_class, whole, False, formatting_func, dataset_name)
            formatting_func = None
            if not packing or args.packing_strategy == "bfd":
                from_end = args.truncation_mode == "keep_end" and not packing
                _report_cut_rows(dataset, dataset_name, args.max_length, from_end)
        return super()._prepare_dataset(dataset, processing_class, args, packing, formatting_func, dataset_name)


def _report_cut_rows(dataset: Dataset, name: str, limit: int, from_end: bool) -> None:
    cut, unlabelled = [], []
    for number, labels in enumerate(dataset["labels"], 1):
        if len(labels) > limit:
            cut.append(number)
        if all(label == -100 for label in (labels[-limit:] if from_end else labels[:limit])):
            unlabelled.append(number)
    if len(unlabelled) == len(dataset):
        raise InputError(f"No row of the {name} data set has a token to learn within max_length={limit}. Raise it.")
    for rows, what in ((cut, f"are cut to max_length={limit}"), (unlabelled, "have no token left to learn from")):
        if rows:
            logger.warning("%d of %d %s rows %s. The first is row %d.", len(rows), len(dataset), name, what, rows[0])
