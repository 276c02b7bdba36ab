"""PEFT's LoRA layers, subclassed to hand A and B to the kernels instead of building W + BA.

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


class KernelLoraLayer(peft_layers.LoraLayer):
    """A LoRA layer that gives its adapters to the kernels: the base of the dense and the expert layer."""

    def rollout_lora(self) -> Lora | None:
        """Return the engine's contiguous copy of `active_lora()`, during a rollout."""
        batch = current_batch()
        return batch.lora_weights.get(self) if batch else None

    def enabled_adapters(self) -> list[str]:
        """Return the names of the adapters that a forward of this layer must add."""
        if self.disable_adapters or self.merged:
            return []
        return [name for name in self.active_adapters if name in self.lora_A]

    def active_lora(self) -> Lora | None:
        """Return the enabled adapters as one LoRA, concatenated along the rank, or None if there are none."""
        num_experts = getattr(self, "num_experts", 1)
        loras = []
        for name in self.enabled_adapters():
            # PEFT lays A out as [E, r, in], but B as [out, r, E].
            a = self.lora_A[name].weight.unflatten(0, (num_experts, -1))
            b = self.lora_B[name].weight.unflatten(1, (-1, num_experts)).permute(2, 1, 0)
            loras.append(Lora(a, b, float(self.scaling[name])))
        if len(loras) < 2:
            return loras[0] if loras else None
        return Lora(
            torch.cat([lora.a for lora in loras], 1), torch.cat([lora.b * lora.scale for lora in loras], 1), 1.0
        )


@dataclass(frozen=True)
class ExpertShard:
    """How expert parallel shards an adapter's `matrix`, which is "lora_A" or "lora_B"."""

    matrix: str
    num_local_experts: int
    ep_rank: int
    ep_size: int

    def shard(self, full: Tensor) -> Tensor:
        """Return a copy of the rows of A, or the columns of B, that belong to this rank's experts."""
        if self.matrix == "lora_A":
            return full.unflatten(0, (self.ep_size, -1))[self.ep_rank].clone()
        return full.unflatten(1, (-1, self.ep_size, self.num_local_experts))[:, :, self.ep_rank].flatten(1).clone()

    def merge(self, shards: Tensor) -> Tensor:
        """Return the full matrix, from every rank's shard as [ranks, ...]."""
        if self.matrix == "lora_A":
            return shards.flatten(0, 1)
        return shards.unflatten(2, (-1, self.num_local_experts)).permute(1, 2, 0, 3).flatten(1)


class ParamWrapper(peft_layers.ParamWrapper, KernelLoraLayer):
    """One expert parameter's adapter. PEFT recognizes nested wrappers by this class name."""

    num_experts: int  # On this rank.

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        on_our_kernels = self.get_base_layer().config._experts_implementation == IMPLEMENTATION
        if not on_our_kernels:
            log_once("The experts implementation was changed, so PEFT builds W + BA on every forward, which is slow.")
        if on_our_kernels and self.enabled_adapters() and kwargs.get("adapter_names") is None:
            adapters = {**kwargs.pop("adapters", {}), self.parameter_name: self.rollout_lora() or self.active_lora()}
            return self.base_layer(x, *args, adapters=adapters, **kwargs)
        return super().forward(x, *args, **kwargs)

    def expert_shards(self, adapter: str) -> dict[Tensor, ExpertShard]:
        """Return the shard specs of an adapter's A and B, or none if the experts are not sharded."""
        group = expert_group_of(self.get_base_layer())
        if group.size == 1:
            return {}
        return {
            getattr(self, matrix)[adapter].weight: ExpertShard(matrix, self.num_experts, group.rank, group.size)
            for matrix in ("lora_A", "lora_B")
        }

    def shard_adapter(self, adapter: str) -> None:
        """Replace an adapter's full A and B by this rank's shards."""
        for weight, spec in self.expert_shards(adapter).items():
            weight.data = spec.shard(weight.data)

    def update_layer(self, adapter_name: str, *args: Any, **kwargs: Any) -> None:
        """Initialize an adapter for all the experts and then shard it, so that its values are those of one rank."""
        num_local_experts = self.num_experts
        self.num_experts = num_local_experts * expert_group_of(self.get_base_layer()).size
        try:
            super().update_layer(adapter_name, *args, **kwargs)
        finally:
            self.num_experts = num_local_experts
        self.shard_adapter(adapter_name)

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *args: Any) -> None:
        """Load this rank's shards, from either a full state dict or a sharded one."""
        for adapter in self.lora_A:
            for weight, spec in self.expert_shards(adapter).items():
                key = f"{prefix}{spec.matrix}.{adapter}.weight"
                if key in state and state[key].numel() == weight.numel() * spec.ep_size:
                    state[key] = spec.shard(state[key])
        super()._load_from_state_dict(state, prefix, *args)


def expert_shards(model: nn.Module) -> dict[Tensor, ExpertShard]:
    """Return the spec of each adapter weight that expert parallel has sharded."""
    specs: dict[Tensor, ExpertShard] = {}
    for module in model.modules():
        if isinstance(module, ParamWrapper):
            for adapter in module.lora_A:
                specs |= module.expert_shards(adapter)
    return specs


class LoraLinear(peft_layers.Linear, KernelLoraLayer):
    """A dense layer's adapter, fused into the base layer's GEMM where it is `fusable`."""

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        rollout_lora = self.rollout_lora()
        if rollout_lora:
            return self.base_layer.project(x, rollout_lora)
        if not args and not kwargs and self.fusable():
            return self.base_layer.project(x, self.active_lora())
        return super().forward(x, *args, **kwargs)

    def fusable(self) -> bool:
        """Return whether this is plain LoRA on a frozen weight. Dropout, DoRA and the like take PEFT's forward."""
        names = self.enabled_adapters()
        factors = [side[name] for side in (self.lora_A, self.lora_B) for name in names]
        if names and not all(map(can_bypass, [self.base_layer, *factors])):
            log_once("LoRA is not fused into the linear layers that have hooks or another forward.")
            return False
        is_plain = not any(
            name in self.lora_variant
            or self.lora_bias[name]
            or (self.training and getattr(self.lora_dropout[name], "p", 0) > 0)
            for name in names
        )
        # Under autocast, an fp32 weight is quicker through the cast that PEFT's forward gets.
        weight = self.base_layer.weight
        is_autocast = weight.itemsize == 4 and torch.is_autocast_enabled(weight.device.type)
        is_offloaded = hasattr(self.base_layer, "_hf_hook")
        return bool(names) and is_plain and not is_autocast and not is_offloaded and self.base_layer.is_frozen()


class DirectlyReadLoraLinear(LoraLinear):
    """The adapter of a layer whose `weight` its parent reads. That weight is W + BA, where PEFT's is W alone."""

    @property
    def weight(self) -> Tensor:
        weight = self.base_layer.weight
        deltas = [self.get_delta_weight(name) for name in self.enabled_adapters()]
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
    """Give float weights to fully fine-tuned modules: a quantized weight gets no gradient."""
    for module in trained.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            # A weight that FSDP has yet to read is refused when its layer is sharded.
            if isinstance(weight, QuantizedTensor) and not weight.is_placeholder:
                values = dequantize(weight, is_experts(module) and bool(module.is_transposed))
                setattr(module, name, nn.Parameter(values, weight.requires_grad))


def set_dense_dropout(model: nn.Module, adapter: str, probability: float) -> None:
    """Give an adapter dropout on its dense layers. PEFT refuses a config with both dropout and expert targets."""
    for module in model.modules():
        if isinstance(module, peft_layers.Linear) and adapter in module.lora_dropout:
            module.lora_dropout[adapter] = nn.Dropout(probability).train(module.training)
