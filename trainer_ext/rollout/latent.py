"""Latent attention on pages that hold the latent: the expansion moves to the query's and the output's side."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..formats.tensor import QuantisedTensor
from ..kernels.quant.quant_ref import dequantize
from ..layers.lora import LoraLinear


def _unexpanded(latent: Tensor, rotary_key: Tensor) -> tuple[Tensor, Tensor]:
    return rotary_key, latent


def keeps_latent(module: nn.Module) -> bool:
    return vars(module).get("expand_kv") is _unexpanded


@contextmanager
def latents_kept(model: nn.Module) -> Iterator[None]:
    """An expansion under another kind of adapter than plain LoRA is left to run, and its pages are wider."""
    blocks = [
        block
        for block in model.modules()
        if type(block).__name__ == "DeepseekV3Attention"
        if isinstance(layer := block.kv_b_proj, nn.Linear)
        or (isinstance(layer, LoraLinear) and (layer.packed or not layer.live_adapters()))
    ]
    for block in blocks:
        vars(block)["expand_kv"] = _unexpanded
    try:
        yield
    finally:
        for block in blocks:
            del vars(block)["expand_kv"]


@dataclass(frozen=True)
class Absorbed:
    """A block's expansion, as [heads, key width + value width, latent]. Only a quantised one is a copy."""

    weight: Tensor

    @classmethod
    def of(cls, block: Any) -> "Absorbed":
        weight = block.kv_b_proj.weight
        matrix = (
            dequantize(weight.stored, 0).to(weight.dtype) if isinstance(weight, QuantisedTensor) else weight.detach()
        )
        return cls(matrix.unflatten(0, (block.num_heads, -1)))

    def queries(self, block: Any, query: Tensor) -> Tensor:
        """The rotary part, then the part that meets the latent."""
        keys = slice(block.qk_nope_head_dim)
        plain, rotary = query[..., keys], query[..., keys.stop :]
        absorbed = torch.einsum("thk,hkl->thl", plain, self.weight[:, keys])
        if lora := getattr(block.kv_b_proj, "packed", None):
            b = lora.b[0].unflatten(1, (block.num_heads, -1))[..., keys]
            absorbed = absorbed + torch.einsum("thk,rhk->thr", plain.to(b), b) @ lora.a[0] * lora.scale
        return torch.cat([rotary, absorbed.to(query.dtype)], -1)

    def values(self, block: Any, mixed: Tensor) -> Tensor:
        values = slice(block.qk_nope_head_dim, None)
        out = torch.einsum("thl,hvl->thv", mixed, self.weight[:, values])
        if lora := getattr(block.kv_b_proj, "packed", None):
            b = lora.b[0].unflatten(1, (block.num_heads, -1))[..., values]
            out = out + torch.einsum("thr,rhv->thv", mixed.to(b) @ lora.a[0].T, b) * lora.scale
        return out.to(mixed.dtype)
