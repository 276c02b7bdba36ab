"""MLA with weight absorption. The KV cache holds the latent, and `kv_b_proj` moves to the query and the output."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from ..kernels.operands import Lora
from ..kernels.quant.quant_ref import dequantize
from .forward_batch import current_batch
from .linear import Linear
from .lora import LoraLinear
from .overrides import HFModule, can_bypass
from .quantized_tensor import QuantizedTensor


def _expand_kv(module: HFModule, latent: Tensor, rope_key: Tensor) -> tuple[Tensor, Tensor]:
    """Return the key and the value for attention. Where the cache holds the latent, those are the two inputs."""
    batch = current_batch()
    if batch and module.layer_idx in batch.latent_layers:
        return rope_key, latent
    return type(module).expand_kv(module, latent, rope_key)


def allow_latent_cache(module: HFModule) -> None:
    """Let a `ForwardBatch` skip the expansion in this MLA module."""
    module.expand_kv = partial(_expand_kv, module)


def can_absorb(module: HFModule) -> bool:
    """Return whether the module's expansion is a matrix, with at most plain LoRA on it."""
    if "expand_kv" not in vars(module):
        return False
    projection = module.kv_b_proj
    if not can_bypass(projection):
        return False
    if isinstance(projection, LoraLinear):
        return projection.fusable() or (can_bypass(projection.base_layer) and not projection.enabled_adapters())
    return type(projection) is Linear


@dataclass(frozen=True)
class AbsorbedWeight:
    """A module's `kv_b_proj`, as [heads, qk_nope_head_dim + v_head_dim, latent]. Only a quantized one is a copy."""

    weight: Tensor

    @classmethod
    def of(cls, module: HFModule) -> "AbsorbedWeight":
        weight = module.kv_b_proj.weight
        matrix = (
            dequantize(weight.stored, 0).to(weight.dtype) if isinstance(weight, QuantizedTensor) else weight.detach()
        )
        return cls(matrix.unflatten(0, (module.num_heads, -1)))

    def project_query(self, module: HFModule, query: Tensor) -> Tensor:
        """Return the query's RoPE part, followed by the rest projected onto the latent."""
        key_rows = slice(module.qk_nope_head_dim)
        nope = query[..., key_rows]
        absorbed = torch.einsum("thk,hkl->thl", nope, self.weight[:, key_rows])
        if lora := _lora(module):
            b = lora.b[0].unflatten(1, (module.num_heads, -1))[..., key_rows]
            absorbed = absorbed + torch.einsum("thk,rhk->thr", nope.to(b), b) @ lora.a[0] * lora.scale
        return torch.cat([query[..., key_rows.stop :], absorbed.to(query.dtype)], -1)

    def project_output(self, module: HFModule, latent: Tensor) -> Tensor:
        """Expand attention's output from the latent to each head's value."""
        value_rows = slice(module.qk_nope_head_dim, None)
        output = torch.einsum("thl,hvl->thv", latent, self.weight[:, value_rows])
        if lora := _lora(module):
            b = lora.b[0].unflatten(1, (module.num_heads, -1))[..., value_rows]
            output = output + torch.einsum("thr,rhv->thv", latent.to(b) @ lora.a[0].T, b) * lora.scale
        return output.to(latent.dtype)


def _lora(module: HFModule) -> Lora | None:
    return module.kv_b_proj.rollout_lora() if isinstance(module.kv_b_proj, LoraLinear) else None
