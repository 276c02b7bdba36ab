"""TRL's configs, with our settings and with defaults that follow the machine."""

from dataclasses import dataclass, field

import trl

from .platforms.capabilities import capability
from .platforms.device import default_device, detect
from .platforms.formats import FORMAT_CHOICES


@dataclass
class _Shared:
    weight_format: str = field(
        default="auto",
        metadata={
            "help": "How the frozen weights are held. auto keeps the checkpoint's.",
            "choices": list(FORMAT_CHOICES),
        },
    )
    fp8_activations: bool | None = field(
        default=None, metadata={"help": "W8A8: quantize the inputs of FP8 weights too: faster, and less exact."}
    )
    kv_cache_dtype: str = field(
        default="auto", metadata={"help": "The dtype of the rollouts' KV cache.", "choices": ["auto", "fp8"]}
    )
    routing_replay: bool = field(
        default=True, metadata={"help": "GRPO's update sends each token to the experts that its rollout chose."}
    )
    expert_parallel_size: int = field(default=1, metadata={"help": "The experts are sharded over this many ranks."})
    use_cpu: bool | None = field(default=None, metadata={"help": "By default, true if there is no GPU."})
    layer_graphs: bool = field(
        default=True, kw_only=True, metadata={"help": "Use piecewise CUDA graphs: faster, in more memory."}
    )

    def __post_init__(self) -> None:
        if self.use_cpu is None:
            self.use_cpu = default_device().type == "cpu"
        if self.bf16 is None:  # type: ignore[has-type]
            self.bf16 = not (self.use_cpu or self.fp16) and capability(detect(default_device())).bf16  # type: ignore[attr-defined]
        if self.use_cpu:
            self.dataloader_pin_memory = False
        super().__post_init__()  # type: ignore[misc]


@dataclass
class ModelConfig(trl.ModelConfig):
    """`trl.ModelConfig`, with the checkpoint's dtype and no dropout unless they are set."""

    dtype: str | None = field(default=None, metadata=trl.ModelConfig.__dataclass_fields__["dtype"].metadata)
    lora_dropout: float = field(default=0.0, metadata={"help": "LoRA dropout, for the dense layers."})


@dataclass
class SFTConfig(_Shared, trl.SFTConfig):
    """`trl.SFTConfig`, with `weight_format`, `fp8_activations`, `expert_parallel_size` and `layer_graphs`."""

    max_length: int | None = field(
        default=None,
        metadata={"help": "Rows are cut to this many tokens, and packs hold this many. By default no row is cut."},
    )


@dataclass
class GRPOConfig(_Shared, trl.GRPOConfig):
    """`trl.GRPOConfig`, with the settings that `SFTConfig` adds, `kv_cache_dtype` and `routing_replay`."""

    vllm_importance_sampling_mode: str = field(
        default="token_truncate",
        metadata={"help": "How the ratio of the update's probabilities to the rollout's is bounded."},
    )

    def __post_init__(self) -> None:
        if self.load_best_model_at_end and self.metric_for_best_model is None:  # type: ignore[has-type]
            rank_by_reward(self)
        super().__post_init__()


def rank_by_reward(config: trl.GRPOConfig) -> None:
    """Make the evaluation reward decide which checkpoint is best. GRPO's loss says nothing about quality."""
    config.metric_for_best_model = "reward"
    config.greater_is_better = True
    if config.lr_scheduler_type == "reduce_lr_on_plateau":
        config.lr_scheduler_kwargs = {"mode": "max", **(config.lr_scheduler_kwargs or {})}
