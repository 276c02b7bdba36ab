"""Choose what moves to the host when a GPU is short of memory."""

from collections.abc import Mapping

from ..errors import InputError

EMBEDDINGS = "embeddings"
OPTIMIZER = "optimizer"
ACTIVATIONS = "activations"
# The cheapest first: a token reads one row of the embeddings, the optimizer's state crosses the bus twice a step, and
# the activations twice a micro-batch.
OFFLOAD_CHOICES = (EMBEDDINGS, OPTIMIZER, ACTIVATIONS)
DESCRIPTIONS = {
    EMBEDDINGS: "the input embeddings",
    OPTIMIZER: "the optimizer's state",
    ACTIVATIONS: "the checkpointed activations",
}


def check_offload(parts: object) -> None:
    """Refuse a value of `cpu_offload` that is neither None nor a list of parts."""
    is_valid = isinstance(parts, list | tuple) and all(part in OFFLOAD_CHOICES for part in parts)
    if parts is not None and not is_valid:
        raise InputError(f"`cpu_offload` must be a list with any of {', '.join(OFFLOAD_CHOICES)}, not {parts!r:.80}.")


def choose_offload(shortfall: float, sizes: Mapping[str, float]) -> list[str]:
    """Return the first parts that together free `shortfall` bytes, or else all that can. `sizes` are by part."""
    chosen = []
    for part in OFFLOAD_CHOICES:
        if shortfall > 0 and sizes.get(part):
            chosen.append(part)
            shortfall -= sizes[part]
    return chosen
