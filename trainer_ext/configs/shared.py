"""What our configs add to TRL's: our settings, and defaults that follow the machine."""

from dataclasses import dataclass, field

from transformers import TrainingArguments

from ..memory.plan import OFFLOAD_CHOICES, check_offload
from ..platforms.capabilities import capability
from ..platforms.device import default_device, detect
from ..platforms.formats import FORMAT_CHOICES


@dataclass
class SharedConfig:
    """The settings of every trainer. It goes before TRL's config among the bases."""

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
    expert_parallel_size: int = field(default=1, metadata={"help": "The experts are sharded over this many ranks."})
    use_cpu: bool | None = field(default=None, metadata={"help": "By default, true if there is no GPU."})
    layer_graphs: bool = field(
        default=True, kw_only=True, metadata={"help": "Use piecewise CUDA graphs: faster, in more memory."}
    )
    batch_invariant: bool | None = field(
        default=None,
        kw_only=True,
        metadata={"help": "A token's numbers depend only on its own sequence, so rollout and update agree exactly."},
    )
    cpu_offload: list[str] | None = field(
        default=None,
        kw_only=True,
        metadata={"help": f"Which of {', '.join(OFFLOAD_CHOICES)} the host holds. By default, as many as it takes."},
    )

    def __post_init__(self) -> None:
        check_offload(self.cpu_offload)
        if self.use_cpu is None:
            self.use_cpu = default_device().type == "cpu"
        if self.bf16 is None:  # type: ignore[has-type]
            self.bf16 = not (self.use_cpu or self.fp16) and capability(detect(default_device())).bf16  # type: ignore[attr-defined]
        if self.use_cpu:
            self.dataloader_pin_memory = False
        super().__post_init__()  # type: ignore[misc]


@dataclass
class RolloutConfig(SharedConfig):
    """The settings of the trainers that generate."""

    kv_cache_dtype: str = field(
        default="auto", metadata={"help": "The dtype of the rollouts' KV cache.", "choices": ["auto", "fp8"]}
    )
    routing_replay: bool = field(
        default=True, metadata={"help": "The update sends each token to the experts that its rollout chose."}
    )


def rank_by_reward(config: TrainingArguments) -> None:
    """Make the evaluation reward decide which checkpoint is best. An RL loss says nothing about quality."""
    config.metric_for_best_model = "reward"
    config.greater_is_better = True
    if config.lr_scheduler_type == "reduce_lr_on_plateau":
        config.lr_scheduler_kwargs = {"mode": "max", **(config.lr_scheduler_kwargs or {})}
