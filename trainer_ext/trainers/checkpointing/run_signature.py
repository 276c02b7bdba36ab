"""Describe what decides a run's weights, and refuse to resume a checkpoint whose description differs."""

import json
import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from enum import Enum
from pathlib import Path
from typing import Any

from accelerate.data_loader import SeedableRandomSampler
from datasets import Dataset, IterableDataset
from peft import PeftModel
from safetensors import safe_open
from torch import nn
from torch.utils.data import DataLoader, SequentialSampler
from transformers import PreTrainedModel, TrainingArguments, set_seed
from trl.trainer.utils import RepeatSampler

from ...errors import InputError
from ...loading.base_record import BaseRecord, base_differences
from ...loading.origin import current_record
from ...log import log_once
from ...redaction import redact
from .checkpoint_files import read_json, read_resume_state, step_of
from .data_position import batch_sampler_of, sampler_of
from .model_files import FULL_WEIGHTS, matching
from .rng import preserved_rng

# Enough rows to tell two datasets apart, and few enough that long ones are read in about a second.
MAX_CHECKED_ROWS = 1024
# Reading a stream may be slow, and may use its rows up.
MAX_CHECKED_STREAM_ROWS = 4

# The checkpoint's optimizer state would override a new value of these.
OPTIMIZER_SETTINGS = (
    "optim",
    "optim_args",
    "learning_rate",
    "weight_decay",
    "adam_beta1",
    "adam_beta2",
    "adam_epsilon",
)
# The other fields of TrainingArguments that change what is learned, apart from the batch size and the run's length.
TRAINING_SETTINGS = (
    "seed",
    "data_seed",
    "train_sampling_strategy",
    "dataloader_drop_last",
    "lr_scheduler_type",
    "lr_scheduler_kwargs",
    "warmup_steps",
    "max_grad_norm",
    "label_smoothing_factor",
    "neftune_noise_alpha",
)
# A field that TRL or this library adds changes what is learned, unless it matches this: it is about speed, memory,
# rounding, logs or evaluation, or its effect is checked on the model, the rows or the batch size.
_FREE_SETTING = re.compile(
    r"vllm_(?!importance|structured).*|use_vllm|log_.*|num_completions_to_print|.*_eval|eval_.*"
    r"|model_init_kwargs|trust_remote_code|weight_format|fp8_activations|kv_cache_dtype|cast_lm_head_to_fp32"
    r"|expert_parallel_size|layer_graphs|cpu_offload|activation_offloading|ds3_.*|padding_free|pad_to_multiple_of"
    r"|batch_invariant|precompute_ref_.*|dataset_.*|chat_template_path|generation_batch_size|steps_per_generation"
    r"|tool_timeout|max_tool_response_length"  # A tool may be repaired, and so may its limits.
)
_FREE_ADAPTER_KEY = re.compile(
    r"base_model_name_or_path|revision|inference_mode|peft_version|auto_mapping|init_lora_weights"
    r"|target_modules|target_parameters|exclude_modules"  # The names of the trained weights stand for these.
)
_FREE_CONFIG_KEY = re.compile(
    r"_.*|output_.*|.*_token_id|.*dtype|use_cache|architectures|transformers_version|quantization_config|auto_map"
)
# What tensors' shapes do not show of an adapter.
_ADAPTER_SCALE_KEYS = ("peft_type", "r", "lora_alpha", "use_rslora", "use_dora")


@dataclass(frozen=True)
class RunSignature:
    """Holds only what JSON can, and nothing that is compared depends on paths, devices or the parallel strategy."""

    adapter: dict[str, Any]
    trained_weights: int  # A checksum of their names.
    lora_tensors: int
    base: dict[str, Any]  # The fields of a BaseRecord.
    config: dict[str, Any]
    optimizer: dict[str, Any]
    settings: dict[str, Any]
    batch: dict[str, int]
    num_rows: int | None
    rows: list[int]  # Checksums of the first rows, in the order in which they are trained on.
    row_steps: list[int]  # For each, the number of steps that are done before it is reached.


def describe_run(
    args: TrainingArguments, model: PreTrainedModel | PeftModel, dataset: Any, dataloader: DataLoader
) -> RunSignature:
    """Return the signature of a run. Call it in the first process, with a data loader that will not be used again."""
    adapter = model.active_peft_config.to_dict() if isinstance(model, PeftModel) else {}
    if adapter:
        adapter["lora_dropout"] = _lora_dropout(model)
    record = current_record(model)
    inherited = {field.name for field in fields(TrainingArguments)}
    added = [field.name for field in fields(args) if field.name not in inherited]
    compared = [*TRAINING_SETTINGS, *(name for name in added if not _FREE_SETTING.fullmatch(name))]
    optimizer = _plain({name: getattr(args, name) for name in OPTIMIZER_SETTINGS})
    optimizer["optim"] = optimizer["optim"].removesuffix("_fused")
    settings = _plain(redact({name: getattr(args, name, None) for name in compared}))
    if settings.get("loss_type") == "chunked_nll":
        settings["loss_type"] = "nll"
    trained = [name for name, weight in model.named_parameters() if weight.requires_grad]
    rows = _first_rows(args, dataset, dataloader)
    return RunSignature(
        adapter=_without(_plain(adapter), _FREE_ADAPTER_KEY),
        trained_weights=_checksum(trained),
        lora_tensors=len([name for name in trained if ".lora_" in name]),
        base={**_plain(redact(vars(record))), "fingerprint": record.fingerprint},
        config=_without(_plain(model.config.to_dict()), _FREE_CONFIG_KEY),
        optimizer=optimizer,
        settings=settings,
        batch=_batch_sizes(args),
        num_rows=len(dataset) if hasattr(dataset, "__len__") else None,
        rows=[checksum for checksum, _ in rows],
        row_steps=[step for _, step in rows],
    )


def check_resume(checkpoint: Path, run: RunSignature, max_steps: int, exact: bool) -> None:
    """Raise InputError if `run` is not the run that wrote `checkpoint`.

    Without `exact`, only the model, the adapter and the optimizer must be the same.
    """
    refusal = f"{checkpoint} cannot be resumed"
    step = step_of(checkpoint)
    if step > max_steps:
        raise InputError(f"{refusal}: this run ends at step {max_steps}. Raise `max_steps` or `num_train_epochs`.")
    state = read_resume_state(checkpoint)
    if state:
        saved = RunSignature(**state["signature"])
    else:
        log_once(f"{checkpoint} does not record its base model, data or settings, so they are not checked.")
        saved = _assume_same_run(checkpoint, run)
    if not run.adapter and not run.settings.get("beta") and run.base["path"] == str(checkpoint.absolute()):
        # With no adapter and no reference model, the checkpoint can be its own base.
        saved = replace(saved, base=run.base)
    if reason := _other_model(saved, run):
        advice = "Undo that change, or start a new run from its weights."
        if saved.adapter and saved.lora_tensors != run.lora_tensors:
            advice = "To go on with its own adapter, give the checkpoint as the model, with no `peft_config`."
        raise InputError(f"{refusal}: {reason}. {advice}")
    if exact and (reason := _other_course(saved, run, step)):
        raise InputError(
            f"{refusal}: {reason}. Undo that change, or set `ignore_data_skip` to go on with it from the start of an"
            " epoch."
        )


def _assume_same_run(checkpoint: Path, run: RunSignature) -> RunSignature:
    """Return `run`, but for what the weights of a checkpoint with no signature show."""
    if matching(checkpoint, FULL_WEIGHTS):
        return replace(run, adapter={})
    config = read_json(checkpoint / "adapter_config.json")
    weights = checkpoint / "adapter_model.safetensors"
    if config is None or not weights.exists():
        return run
    with safe_open(weights, "pt") as file:
        names = file.keys()
    scale = {key: config[key] for key in _ADAPTER_SCALE_KEYS if key in config}
    return replace(run, adapter=scale, lora_tensors=len([name for name in names if ".lora_" in name]))


def _other_model(saved: RunSignature, run: RunSignature) -> str | None:
    if bool(saved.adapter) != bool(run.adapter):
        return "it holds an adapter, and this run has none" if saved.adapter else "it was trained without an adapter"
    if differences := base_differences(BaseRecord(**saved.base), BaseRecord(**run.base)):
        return differences[0]
    if change := _changed(saved.adapter, run.adapter) or _changed(saved.config, run.config):
        return change
    if (saved.trained_weights, saved.lora_tensors) != (run.trained_weights, run.lora_tensors):
        return "it trained other weights, as with other `target_modules`"
    return _changed(saved.optimizer, run.optimizer)


def _other_course(saved: RunSignature, run: RunSignature, step: int) -> str | None:
    if change := _changed(saved.settings, run.settings):
        return change
    before = {name: size for name, size in saved.batch.items() if name != "processes"}
    change = _changed(before, run.batch)
    if change and saved.batch["processes"] == run.batch["processes"]:
        return change
    if saved.num_rows != run.num_rows:
        return f"the number of training rows was {saved.num_rows or 'unknown'} and is now {run.num_rows or 'unknown'}"
    # A row that was not reached yet may change, so that one that stopped the run can be repaired.
    for theirs, ours, steps_before in zip(saved.rows, run.rows, saved.row_steps, strict=False):
        if steps_before < step and theirs != ours:
            return "it was trained on other rows, or on the same in another order or with another tokenizer"
    if change:
        log_once(
            f"With {run.batch['processes']} processes the run will not repeat the earlier one: {change}. Set"
            " gradient_accumulation_steps or per_device_train_batch_size to keep the batch size."
        )
    return None


def _changed(saved: Mapping[str, Any], now: Mapping[str, Any]) -> str | None:
    """Describe the first difference. A key that only one side has belongs to another version of a library."""
    for name, value in saved.items():
        if name in now and now[name] != value:
            if name.endswith("_config") and isinstance(value, dict) and isinstance(now[name], dict):
                if change := _changed(value, now[name]):
                    return change
            else:
                return f"{name} was {value!r:.200} and is now {now[name]!r:.200}"
    return None


def _lora_dropout(model: nn.Module) -> float:
    """Return the dropout in force. The adapter's config has none if it targets experts."""
    modules = (module for name, module in model.named_modules() if ".lora_dropout." in name)
    return max((module.p for module in modules if isinstance(module, nn.Dropout)), default=0.0)


def _batch_sizes(args: TrainingArguments) -> dict[str, int]:
    total = args.per_device_train_batch_size * args.gradient_accumulation_steps * args.world_size
    sizes = {
        "processes": args.world_size,
        "the batch size (per_device_train_batch_size x gradient_accumulation_steps x processes)": total,
    }
    if hasattr(args, "generation_batch_size"):
        sizes["generation_batch_size"] = args.generation_batch_size
    return sizes


def _first_rows(args: TrainingArguments, dataset: Any, dataloader: DataLoader) -> list[tuple[int, int]]:
    """Return the checksum of each of the first rows, and the number of steps before it. That is 0 if it is unknown."""
    if isinstance(dataset, IterableDataset):
        with preserved_rng(args.device):
            set_seed(args.seed)
            return [(_checksum(row), 0) for row in dataset.take(MAX_CHECKED_STREAM_ROWS)]
    dataset = getattr(dataloader, "dataset", None)  # Without the columns that training does not read.
    if not isinstance(dataset, Dataset):
        return []
    sampler = sampler_of(dataloader)
    steps_before: dict[int, int] = {}
    if type(sampler) in (SeedableRandomSampler, RepeatSampler, SequentialSampler):
        per_step = batch_sampler_of(dataloader).batch_size * args.gradient_accumulation_steps * args.world_size
        for position, index in enumerate(sampler or ()):
            steps_before.setdefault(index, position // per_step)
            if len(steps_before) == MAX_CHECKED_ROWS:
                break
    else:
        steps_before = dict.fromkeys(range(min(len(dataset), MAX_CHECKED_ROWS)), 0)
    # A reference's precomputed log-probs are rounded otherwise on other hardware.
    columns = [name for name in dataset.column_names if not re.fullmatch("ref_.*logps", name)]
    table = dataset.with_format("arrow", columns=columns)
    return [(_checksum(table[index].to_pylist()), step) for index, step in steps_before.items()]


def _checksum(value: Any) -> int:
    return zlib.crc32(json.dumps(value, sort_keys=True, default=_json_value).encode())


def _plain(value: Any) -> Any:
    """Return `value` as it is after a round trip through JSON."""
    return json.loads(json.dumps(value, default=_json_value))


def _json_value(value: Any) -> Any:
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, set):
        return sorted(value)
    if isinstance(value, bytes):
        return zlib.crc32(value)
    # Other objects are known by their type, because their text may hold an address.
    return value.tolist() if hasattr(value, "tolist") else type(value).__name__


def _without(values: dict[str, Any], free: re.Pattern[str]) -> dict[str, Any]:
    return {
        key: _without(value, free) if isinstance(value, dict) and key.endswith("_config") else value
        for key, value in values.items()
        if not free.fullmatch(key)
    }
