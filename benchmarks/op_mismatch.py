"""Name every op whose output in the update differs from that in the rollout, given equal inputs.

The rollout runs without graphs, and each op's output rows are stored under a hash of their input rows. The update looks
its rows up, counts those that differ, and goes on with the rollout's. So a fault does not hide those after it.

"Unmatched" rows had inputs that the rollout never saw: code between the ops rounded them differently, or the rollout
has fused that op into another. Decode runs without the skinny GEMM here, as it does under `batch_invariant`.
"""

import argparse
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from unittest.mock import patch

import torch
from mismatch import MODES, random_prompts, roll_out, score, with_adapter
from models import REFERENCE, SHAPES, build
from torch import Tensor

from trainer_ext.kernels import rms_norm_ref
from trainer_ext.layers import lm_head, router
from trainer_ext.layers.attention import VarlenAttention
from trainer_ext.layers.recurrent.varlen import VarlenRecurrence
from trainer_ext.models.inspection import vocab_size_of
from trainer_ext.platforms import decode_ops, norm_ops, ops, recurrent_ops, router_ops
from trainer_ext.rollout.paged_attention import PagedAttention
from trainer_ext.rollout.session import release_cuda_graphs
from trainer_ext.rollout.state_slots import DecodeRecurrence, PrefillRecurrence


def rows_of(tensor: Tensor, num_rows: int) -> Tensor:
    """Return each token's bytes."""
    return tensor.detach().reshape(num_rows, -1).contiguous().view(torch.uint8)


@cache
def _multipliers(count: int, device: torch.device) -> Tensor:
    return torch.randint(2**62, (count,), generator=torch.Generator().manual_seed(0)).to(device)


def row_hashes(tensors: Sequence[Tensor], num_rows: int) -> Tensor:
    data = torch.cat([rows_of(each, num_rows) for each in tensors], 1)
    return (data.long() * _multipliers(data.shape[1], data.device)).sum(1)


class Comparison:
    """Holds the rollout's rows, and by op the counts of the rows that were `equal`, `different` or `unmatched`."""

    def __init__(self) -> None:
        self.is_rollout = True
        self.stored: dict[Hashable, list[list[Tensor]]] = defaultdict(list)
        self.counts: dict[str, Counter[str]] = defaultdict(Counter)

    def visit(self, op: str, owner: Hashable, num_rows: int, inputs: Sequence[Tensor], outputs: Sequence[Tensor]):
        """Store a call's rows, or compare them and put the rollout's in their place. `owner` tells layers apart."""
        keys = row_hashes(inputs, num_rows)
        if self.is_rollout:
            self.stored[op, owner].append([keys, *(each.reshape(num_rows, -1).clone() for each in outputs)])
            return
        if (op, owner) not in self.stored:
            self.counts[op]["unmatched"] += num_rows
            return
        known, *values = map(torch.cat, zip(*self.stored[op, owner], strict=True))
        # A token that the rollout ran twice, in prefill and then in decode, goes on from the later one.
        known, order = known.sort(stable=True)
        places = (torch.searchsorted(known, keys, right=True) - 1).clamp(min=0)
        found = known[places] == keys
        differs = torch.zeros_like(found)
        for output, stored in zip(outputs, values, strict=True):
            rows = output.detach().reshape(num_rows, -1)
            wanted = torch.where(found[:, None], stored[order[places]], rows)
            differs |= (rows_of(wanted, num_rows) != rows_of(rows, num_rows)).any(1)
            output.data.copy_(wanted.view(output.shape))
        self.count(op, differs[found])
        self.counts[op]["unmatched"] += int((~found).sum())

    def count(self, op: str, differs: Tensor) -> None:
        self.counts[op].update(equal=int((~differs).sum()), different=int(differs.sum()))


def _tokens(x: Tensor) -> int:
    return x.shape[:-1].numel()


def _address(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


# Each takes an op's result and then its arguments, and returns the arguments of `Comparison.visit`.


def _linear(out, x, projection, *_):
    _, n, k = projection.weight.shape
    return f"linear N={n},K={k}", _address(projection.weight.data), _tokens(x), [x], [out]


def _experts(out, x, ids, weights, up, *_):
    return "experts", _address(up.weight.data), len(x), [x, ids, weights], [out]


def _act_and_mul(out, gate, up, *_):
    return "activation", None, _tokens(gate), [gate] if up is None else [gate, up], [out]


def _norm(out, x, norm):
    return "norm", _address(norm.weight), _tokens(x), [x], [out]


def _rope(out, heads, rotary, norms):
    owner = len(heads), heads[0].shape[1:], *(norm and _address(norm.weight) for norm in norms)
    return "QK norm and RoPE", owner, len(heads[0]), [*heads, rotary.cos, rotary.sin], out


def _attention(out, backend, module, query, key, value, options):
    return "attention", module.layer_idx, len(query), [query, key, value], [out]


def _recurrence(out, backend, op, *inputs):
    return "recurrence", op, len(inputs[0]), inputs, [out]


def _gated_norm(out, x, gate, norm):
    return "gated norm", _address(norm.weight), len(x), [x, gate], [out]


def _router_logits(out, x, weight, *_):
    return "router logits", _address(weight), len(x), [x], [out]


def _route(out, logits, *_, **__):
    return "routing weights", None, len(logits), [logits], [out.weights, out.ids]


def _head(out, hidden, *_):
    return "LM head", None, len(hidden), [hidden], [out]


OPS = (
    (ops, "linear", _linear),
    (ops, "fused_moe", _experts),
    (decode_ops, "moe", _experts),
    (ops, "act_and_mul", _act_and_mul),
    (norm_ops, "rms_norm", _norm),
    (norm_ops, "rope", _rope),
    (PagedAttention, "__call__", _attention),
    (VarlenAttention, "__call__", _attention),
    (PrefillRecurrence, "__call__", _recurrence),
    (DecodeRecurrence, "__call__", _recurrence),
    (VarlenRecurrence, "__call__", _recurrence),
    (recurrent_ops, "gated_rms_norm", _gated_norm),
    (router, "_logits", _router_logits),
    (router_ops, "fp32_logits", _router_logits),
    (router_ops, "route", _route),
    (lm_head, "_raw_logits", _head),
)


@contextmanager
def watched_ops(comparison: Comparison) -> Iterator[None]:
    fused_add_rms_norm = norm_ops.fused_add_rms_norm
    decode_moe = decode_ops.moe

    def watch(op: Callable, describe: Callable) -> Callable:
        def watched(*args, **kwargs):
            result = op(*args, **kwargs)
            comparison.visit(*describe(result, *args, **kwargs))
            return result

        return watched

    def unfused_add_norm(residual, output, norm):
        """Only decode has this op, so it is compared on the spot with the steps that the update takes."""
        fused = fused_add_rms_norm(residual, output, norm)
        inner_norm = norm_ops.rms_norm if ops.uses_triton(residual.device) else rms_norm_ref.rms_norm
        with patch.object(rms_norm_ref, "rms_norm", inner_norm):
            total = rms_norm_ref.add_to_residual(residual, output)
        normed = norm_ops.rms_norm(total, norm)
        comparison.count("fused add + norm", ((fused[0] != total) | (fused[1] != normed)).any(-1))
        return total, normed

    with ExitStack() as stack:
        # A pending sum has no rows to compare.
        stack.enter_context(patch.object(decode_ops, "moe", lambda *args: decode_ops.finished(decode_moe(*args))))
        stack.enter_context(patch.object(decode_ops, "skinny_linear", lambda *_: None))
        for owner, name, describe in OPS:
            stack.enter_context(patch.object(owner, name, watch(getattr(owner, name), describe)))
        stack.enter_context(patch.object(norm_ops, "fused_add_rms_norm", unfused_add_norm))
        stack.enter_context(patch.object(ops, "has_graphs", lambda _: False))
        yield


def compare_ops(model, prompts: list[list[int]], group: int, length: int) -> dict[str, Counter[str]]:
    """Return the counts by op, for an update with gradients that does not replay the routes, and one that does."""
    comparison = Comparison()
    release_cuda_graphs(model)
    with watched_ops(comparison):
        rows = roll_out(model, prompts, group, length)
        for row in rows:
            # The update runs a row's last token too, and the rollout does not.
            del row.output_ids[-1], row.logprobs[-1]
        comparison.is_rollout = False
        for replay in (False, True):
            with torch.autocast(model.device.type, torch.bfloat16, enabled=model.device.type != "cpu"):
                gaps, _ = score(model, rows, replay)
            comparison.count("log-softmax", gaps != 0)
    release_cuda_graphs(model)
    return comparison.counts


def report(counts: dict[str, Counter[str]]) -> str:
    lines = ["| op | equal rows | different | unmatched |"]
    lines += [f"| {op} | {rows['equal']} | {rows['different']} | {rows['unmatched']} |" for op, rows in counts.items()]
    return "\n".join(lines)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("modes", nargs="+", choices=[mode for mode, (_, cache) in MODES.items() if cache == "auto"])
    parser.add_argument("--shape", choices=SHAPES, default=REFERENCE)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--batch-invariant", action=argparse.BooleanOptionalAction, default=True)
    options = parser.parse_args()
    for mode in options.modes:
        loading, _ = MODES[mode]
        model = with_adapter(build(options.shape, options.layers), batch_invariant=options.batch_invariant, **loading)
        counts = compare_ops(model, random_prompts(4, 300, vocab_size_of(model)), group=4, length=24)
        print(f"{options.shape} in {mode}\n{report(counts)}", flush=True)
        del model
