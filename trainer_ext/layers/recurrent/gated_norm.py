"""Tell when a mixer's gated RMSNorm can run as one kernel."""

from ...kernels.operands import needs_grad
from ...log import log_once
from ..overrides import HFModule, can_bypass


def can_fuse_norm(norm: HFModule) -> bool:
    """Return whether the kernel may stand in for this gated norm. If not, log why."""
    is_stock = type(norm).__module__.startswith("transformers.models.")
    if is_stock and can_bypass(norm) and not needs_grad(norm.weight):
        return True
    log_once("The gated norms of the recurrent layers are not fused, because they are trained, adapted or hooked.")
    return False
