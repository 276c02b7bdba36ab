"""Our entry in transformers' experts registry."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor, nn
from transformers.integrations import moe

from ..kernels.moe import fused_moe_ref
from ..kernels.operands import Activation, Lora, Projection
from ..kernels.pending_sum import PendingSum
from ..log import log_once
from ..platforms import decode_ops, ops
from .activations import experts_activation
from .expert_group import SINGLE_RANK, ExpertGroup
from .forward_batch import ForwardBatch, current_batch
from .overrides import HFModule, override_of
from .quantized_tensor import QuantizedTensor, quantizes_activations, stored_weight

IMPLEMENTATION = "trainer_ext"


def is_experts(module: HFModule) -> bool:
    """Return whether the module takes its forward from the registry."""
    return "is_concatenated" in vars(module) and "has_gate" in vars(module)


def experts_modules(model: nn.Module) -> Iterator[tuple[str, HFModule]]:
    return ((name, module) for name, module in model.named_modules() if is_experts(module))


def weight_names(module: HFModule) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def has_experts(model: nn.Module) -> bool:
    """Return whether the model is an MoE, even if its experts do not take their forward from the registry."""
    return any("expert" in name for name, _ in model.named_modules())


def expert_group_of(model: nn.Module) -> ExpertGroup:
    """Return the ranks that shard the experts of a model, or of one layer."""
    return next((vars(module).get("expert_group", SINGLE_RANK) for _, module in experts_modules(model)), SINGLE_RANK)


def expert_count(module: HFModule) -> int:
    """Return a layer's number of experts, those on other ranks included."""
    return len(module.get_parameter("down_proj")) * expert_group_of(module).size


def kernel_activation(module: HFModule) -> Activation | None:
    """Return the activation that `use_our_experts` found the kernels to fuse for this module, if any."""
    return vars(module).get("kernel_activation")


def experts_forward(
    self: HFModule,
    x: Tensor,
    expert_ids: Tensor,
    routing_weights: Tensor,
    adapters: dict[str, Lora] | None = None,
    defer_sum: bool = False,
) -> Tensor | PendingSum:
    """Run a layer's experts on [tokens, hidden]. `adapters`, by parameter name, come from the wrappers in `lora.py`.

    With `defer_sum`, a decode step's output may be a `PendingSum`.
    """
    batch = current_batch() or ForwardBatch()
    local_experts = partial(_run_local_experts, self, adapters or {}, batch)
    if group := vars(self).get("expert_group"):
        num_local = len(self.get_parameter("down_proj"))
        return group.dispatch(
            lambda *inputs: decode_ops.finished(local_experts(*inputs)),
            num_local,
            x,
            expert_ids,
            routing_weights,
            batch.is_decode,
        )
    output = local_experts(x, expert_ids, routing_weights)
    return output if defer_sum else decode_ops.finished(output)


def _run_local_experts(
    self: HFModule,
    adapters: dict[str, Lora],
    batch: ForwardBatch,
    x: Tensor,
    expert_ids: Tensor,
    routing_weights: Tensor,
) -> Tensor | PendingSum:
    names = weight_names(self)
    weights = [getattr(self, name) for name in names]
    biases = [getattr(self, f"{name}_bias") if self.has_bias else None for name in names]
    trained = torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in weights + biases)
    if trained and not adapters and not any(isinstance(weight, QuantizedTensor) for weight in weights):
        log_once("The expert weights themselves are trained, so the update uses transformers' experts function.")
        return moe.auto_experts_forward(self, x, expert_ids, routing_weights)
    up, down = (
        Projection(stored_weight(weight, bool(self.is_transposed)), adapters.get(name), bias)
        for name, weight, bias in zip(names, weights, biases, strict=True)
    )
    inputs = x.to(weights[0].dtype)
    activation = kernel_activation(self)
    fp8_activations = quantizes_activations(weights[0])
    with torch.autocast(x.device.type, enabled=False):
        if activation and not trained:
            if batch.is_decode and inputs is x and ops.uses_triton(x.device):
                operands = x, expert_ids, routing_weights, up, down, activation
                return decode_ops.moe(*operands, fp8_activations, batch.batch_invariant, batch.padding_mask)
            output = ops.fused_moe(
                inputs,
                expert_ids,
                routing_weights,
                up,
                down,
                activation,
                fp8_activations,
                batch.before_experts_output,
                batch.batch_invariant,
                batch.padding_mask,
            )
        else:
            reason = "its own weights or biases are trained" if trained else "the kernels do not fuse its activation"
            log_once(f"{type(self).__name__} runs on a slower PyTorch loop, because {reason}.")
            gate = self._apply_gate if self.has_gate else self.act_fn
            post_norm = self._apply_post_expert_norm if self.has_post_expert_norm else None
            output = fused_moe_ref.fused_moe(
                inputs, expert_ids, routing_weights, up, down, gate, fp8_activations, post_norm
            )
    return output.to(x.dtype)


def use_our_experts(model: nn.Module) -> None:
    """Select our function for every experts module, and find its activation."""
    moe.ExpertsInterface.register(IMPLEMENTATION, experts_forward)
    for name, module in experts_modules(model):
        # The model's own setter skips classes whose source file it cannot read, and would do so silently.
        module.config._experts_implementation_internal = IMPLEMENTATION
        module.kernel_activation = experts_activation(module)
        # A Hub kernel in place of a block's forward would read the weights itself, and skip the adapters.
        for owner in (module, moe_block(model, name)):
            is_ours = getattr(override_of(owner), "__module__", "").startswith(f"{__package__}.")
            if not is_ours and not hasattr(owner, "_hf_hook") and vars(owner).pop("forward", None):
                log_once(f"The forward that was set on {type(owner).__name__} is removed: it could skip the adapters.")


def moe_block(model: nn.Module, experts_name: str) -> nn.Module:
    """Return the module that holds the named experts and their router."""
    return model.get_submodule(experts_name.replace(".base_layer", "").rpartition(".")[0])
