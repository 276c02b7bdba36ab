"""Our entry in transformers' attention registry, for forwards that lay all rows end to end in a batch of one."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface

IMPLEMENTATION = "trainer_ext_rows"


class NeedsOwnAttention(Exception):
    """The model cannot run on our attention, for the reason given."""


def other_layer_kinds(model: Any) -> set[str]:
    """Layers besides plain attention, such as linear attention and Mamba, which carry state from token to token."""
    kinds = set(getattr(model.config.get_text_config(), "layer_types", None) or ())
    convolves = any(isinstance(module, nn.Conv1d) for module in model.get_decoder().modules())
    return kinds - {"full_attention", "sliding_attention", "moe", "mlp"} or ({"convolution"} if convolves else set())


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None,
    attend: Callable[..., Tensor] | None = None, **options: Any,
) -> tuple[Tensor, None]:  # fmt: skip
    """`attend` comes through the model's kwargs. It takes and returns [tokens, heads, width]."""
    if attend is None or mask is not None:
        raise NeedsOwnAttention("its attention builds a mask of its own or drops extra arguments")
    return attend(module, *(t[0].transpose(0, 1) for t in (query, key, value)), options)[None], None


@contextmanager
def attention_selected(config: Any, name: str = IMPLEMENTATION) -> Iterator[None]:
    """Under a name that it does not know, transformers builds no mask: so ours must not outlive the forward."""
    AttentionInterface.register(IMPLEMENTATION, _attention)
    before, config._attn_implementation_internal = config._attn_implementation, name
    try:
        yield
    finally:
        config._attn_implementation_internal = before
