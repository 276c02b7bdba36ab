"""PEFT's LoRA layers, subclassed to hand their factors to the kernels instead of building W + BA.

Parameters keep PEFT's names and layout, so adapters move freely between us and stock PEFT.
"""

from dataclasses import dataclass
from typing import Any

import torch
from peft.tuners.lora import layer as peft_layers
from peft.utils import ModulesToSaveWrapper
from torch import Tensor, nn

from ..errors import InputError
from ..kernels.operands import Lora
from ..log import log_once
from .experts import IMPLEMENTATION, expert_group_of, is_experts, weight_names
from .forward_batch import current_batch
from .linear import Linear
from .overrides import can_bypass
from .quantized_tensor import QuantizedTensor, dequantize
from .weight_reads import directly_read_layers


class Factors(peft_layers.LoraLayer):
    """What both layers share."""

    def rollout_lora(self) -> Lora | None:
        """Return the engine's contiguous copy of `factors()`, during a rollout."""
        batch = current_batch()
        return batch.lora_weights.get(self) if batch else None

    def live_adapters(self) -> list[str]:
        if self.disable_adapters or self.merged:
            return []
        return [name for name in self.active_adapters if name in self.lora_A]

    def factors(self) -> Lora | None:
        """The active adapters as one. PEFT holds A as (E, r, in), but B as (out, r, E)."""
        count, parts = getattr(self, "num_experts", 1), []
        for name in self.live_adapters():
            a, b = self.lora_A[name].weight, self.lora_B[name].weight
            b = b.unflatten(1, (-1, count)).permute(2, 1, 0)
            parts.append(Lora(a.unflatten(0, (count, -1)), b, float(self.scaling[name])))
        if len(parts) < 2:
            return parts[0] if parts else None
        return Lora(torch.cat([p.a for p in parts], 1), torch.cat([p.b * p.scale for p in parts], 1), 1.0)


@dataclass(frozen=True)
class ExpertShard:
    """The part of a factor that belongs to one process's `count` experts. `side` is lora_A or lora_B."""

    side: str
    count: int
    rank: int
    size: int

    def shard(self, whole: Tensor) -> Tensor:
        if self.side == "lora_A":
            return whole.unflatten(0, (self.size, -1))[self.rank].clone()
        return whole.unflatten(1, (-1, self.size, self.count))[:, :, self.rank].flatten(1).clone()

    def merge(self, pieces: Tensor) -> Tensor:
        """From every process's part, stacked."""
        if self.side == "lora_A":
            return pieces.flatten(0, 1)
        return pieces.unflatten(2, (-1, self.count)).permute(1, 2, 0, 3).flatten(1)


class ParamWrapper(peft_layers.ParamWrapper, Factors):
    """One expert parameter's adapter. PEFT recognises nested wrappers by this class name."""

    num_experts: int

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        ours = self.get_base_layer().config._experts_implementation == IMPLEMENTATION
        if not ours:
            log_once("The experts implementation was changed, so PEFT builds W + BA on every forward, which is slow.")
        if ours and self.live_adapters() and kwargs.get("adapter_names") is None:
            adapters = {**kwargs.pop("adapters", {}), self.parameter_name: self.rollout_lora() or self.factors()}
            return self.base_layer(x, *args, adapters=adapters, **kwargs)
        return super().forward(x, *args, **kwargs)

    def expert_shards(self, adapter: str) -> dict[Tensor, ExpertShard]:
        expert_group, sides = expert_group_of(self.get_base_layer()), ("lora_A", "lora_B")
        return {
            getattr(self, side)[adapter].weight: ExpertShard(
                side, self.num_experts, expert_group.rank, expert_group.size
            )
            for side in (sides if expert_group.size > 1 else ())
        }

    def drop_others(self, adapter: str) -> None:
        for weight, share in self.expert_shards(adapter).items():
            weight.data = share.shard(weight.data)

    def update_layer(self, adapter_name: str, *args: Any, **kwargs: Any) -> None:
        """A new adapter is drawn for all the experts, so that it does not depend on how they are divided."""
        own = self.num_experts
        self.num_experts = own * expert_group_of(self.get_base_layer()).size
        try:
            super().update_layer(adapter_name, *args, **kwargs)
        finally:
            self.num_experts = own
        self.drop_others(adapter_name)

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *args: Any) -> None:
        for adapter in self.lora_A:
            for weight, share in self.expert_shards(adapter).items():
                key = f"{prefix}{share.side}.{adapter}.weight"
                if key in state and state[key].numel() == weight.numel() * share.size:
                    state[key] = share.shard(state[key])
        super()._load_from_state_dict(state, prefix, *args)


def expert_shards(model: nn.Module) -> dict[Tensor, ExpertShard]:
    """The adapter weights of which this process holds only a part."""
    wrappers = (module for module in model.modules() if isinstance(module, ParamWrapper))
    return {
        weight: share for each in wrappers for name in each.lora_A for weight, share in each.expert_shards(name).items()
    }


class LoraLinear(peft_layers.Linear, Factors):
    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if lora := self.rollout_lora():
            return self.base_layer.project(x, lora)
        if not args and not kwargs and self.fusable():
            return self.base_layer.project(x, self.factors())
        return super().forward(x, *args, **kwargs)

    def fusable(self) -> bool:
        """Plain LoRA on a frozen weight. Dropout, DoRA and the like take PEFT's own forward."""
        names = self.live_adapters()
        if names and not can_bypass(self.base_layer):
            log_once("LoRA is not fused into the linear layers that have hooks or another forward.")
            return False
        plain = not any(
            name in self.lora_variant
            or self.lora_bias[name]
            or (self.training and getattr(self.lora_dropout[name], "p", 0) > 0)
            for name in names
        )
        # Under autocast, an fp32 weight is quicker through the cast that PEFT's forward gets.
        cast = self.base_layer.weight.itemsize == 4 and torch.is_autocast_enabled(self.base_layer.weight.device.type)
        offloaded = hasattr(self.base_layer, "_hf_hook")
        return bool(names) and plain and not cast and not offloaded and self.base_layer.frozen()


class DirectlyReadLoraLinear(LoraLinear):
    """The adapter of a layer whose `weight` its parent reads. That weight is W + BA, where PEFT's is W alone."""

    @property
    def weight(self) -> Tensor:
        weight = self.base_layer.weight
        deltas = [self.get_delta_weight(name) for name in self.live_adapters()]
        return sum(deltas, weight).to(weight.dtype)


def use_our_lora(model: nn.Module) -> None:
    """Put PEFT's layers on our kernels, and make sure that each of them takes effect."""
    directly_read = directly_read_layers(model)
    for name, module in model.named_modules():
        if type(module) is peft_layers.ParamWrapper:
            base = module.get_base_layer()  # type: ignore[operator]
            if is_experts(base) and module.parameter_name in weight_names(base):
                module.__class__ = ParamWrapper
        elif type(module) is peft_layers.Linear and type(module.base_layer) is Linear:
            if module in directly_read and (module.lora_variant or any(module.lora_bias.values())):
                raise InputError(f"The model reads the weight of {name} itself, so only plain LoRA can adapt it.")
            module.__class__ = DirectlyReadLoraLinear if module in directly_read else LoraLinear
        elif isinstance(module, ModulesToSaveWrapper):
            _dequantize_in_place(module.modules_to_save)


def _dequantize_in_place(trained: nn.Module) -> None:
    """Give float weights to modules that are trained whole: a quantized weight gets no gradient."""
    for module in trained.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            # A weight that FSDP has yet to read has no codes, and is refused when its layer is sharded.
            if isinstance(weight, QuantizedTensor) and weight.codes.numel():
                values = dequantize(weight, is_experts(module) and bool(module.is_transposed))
                setattr(module, name, nn.Parameter(values, weight.requires_grad))


def set_dense_dropout(model: nn.Module, adapter: str, share: float) -> None:
    for module in model.modules():
        if isinstance(module, peft_layers.Linear) and adapter in module.lora_dropout:
            module.lora_dropout[adapter] = nn.Dropout(share).train(module.training)
