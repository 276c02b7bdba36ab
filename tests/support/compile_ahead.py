"""Compile every kernel for a GPU that need not be here, and print one JSON line for each.

The launchers run on meta tensors, so the kernels get the configs, arguments and alignment hints of a real run.
Usage: python compile_ahead.py TARGET [FORMAT ...]
"""

import json
import re
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from trainer_ext.kernels.attention.kv_cache import AttentionMetadata, KVCachePool, LayerCacheSpec
from trainer_ext.kernels.attention.paged import paged_attention
from trainer_ext.kernels.gemm.config import LayerShape
from trainer_ext.kernels.gemm.dispatch import GemmDispatcher
from trainer_ext.kernels.gemm.tables import load_config_table
from trainer_ext.kernels.linear import linear
from trainer_ext.kernels.logprobs import logits_grad, token_stats
from trainer_ext.kernels.logprobs_ref import LogitTransform
from trainer_ext.kernels.moe.fused_moe import fused_moe
from trainer_ext.kernels.moe.router import topk, topk_softmax
from trainer_ext.kernels.operands import Activation, Lora, Projection, Weight
from trainer_ext.kernels.quant.quant_ref import E4M3, quantize
from trainer_ext.kernels.rms_norm import fused_add_rms_norm, rms_norm
from trainer_ext.kernels.rope import rope
from trainer_ext.kernels.rope_ref import QKNorm
from trainer_ext.kernels.sampling import gumbel_max_sample, logsumexp
from trainer_ext.platforms.capabilities import device_info
from trainer_ext.platforms.device import Device

TARGETS = {
    "8.0": (GPUTarget("cuda", 80, 32), Device("cuda", "NVIDIA A100-SXM4-80GB", (8, 0))),
    "8.9": (GPUTarget("cuda", 89, 32), Device("cuda", "NVIDIA L40S", (8, 9))),
    "9.0": (GPUTarget("cuda", 90, 32), Device("cuda", "NVIDIA H100 80GB HBM3", (9, 0))),
    "10.0": (GPUTarget("cuda", 100, 32), Device("cuda", "NVIDIA B200", (10, 0))),
    "12.0": (GPUTarget("cuda", 120, 32), Device("cuda", "NVIDIA GeForce RTX 5090", (12, 0))),
    "gfx942": (GPUTarget("hip", "gfx942", 64), Device("rocm", "AMD Instinct MI300X")),
}
# Qwen3-30B-A3B's sizes.
EXPERTS = 128
TOP_K = 8
HIDDEN = 2048
INTERMEDIATE = 768
VOCAB_SIZE = 151936
LORA_RANK = 32
# The kernels' arguments that have a row for each token or pair, and those that give the length of such a row.
LARGE_TENSORS = {"%x_ptr", "%x_fp8_ptr", "%out_ptr", "%preact_ptr", "%grad_hidden_ptr", "%grad_preact_ptr"}
ROW_LENGTHS = {"%K", "%N"}
# IR operations whose result stands for their first operand, and those that also pass on an overflow.
ALIASING_OPS = {"tt.splat", "tt.broadcast", "tt.expand_dims", "tt.addptr", "ttg.convert_layout"}
PROPAGATING_OPS = ALIASING_OPS | {"arith.addi", "arith.muli", "arith.extsi"}


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def compile_instead_of_launching(target, report):
    driver = SimpleNamespace(
        get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda _: 0
    )
    triton.runtime.driver.set_active(driver)
    run = JITFunction.run

    def compile_only(self, *args, grid, warmup, **options):
        report(run(self, *args, grid=grid, warmup=True, **options), options)

    JITFunction.run = compile_only


def meta_projection(num_experts, n, k, format, parts=1, rank=LORA_RANK):
    matrices = empty(num_experts, n, k)
    weight = Weight(matrices) if format == "bf16" else quantize(matrices, format, parts)
    lora = Lora(empty(num_experts, rank, k), empty(num_experts, rank, n), 2.0) if rank else None
    return Projection(weight, lora)


def launch_gemms(found, format, table_folder):
    """Run a decode step, and a training step with its backward pass."""
    up = meta_projection(EXPERTS, 2 * INTERMEDIATE, HIDDEN, format, parts=2)
    down = meta_projection(EXPERTS, HIDDEN, INTERMEDIATE, format)
    moe_table = load_config_table(LayerShape(EXPERTS, INTERMEDIATE, 0, format), found, 2, table_folder)
    dense_table = load_config_table(LayerShape(0, 4096, HIDDEN, format), found, 2, table_folder)
    for w8a8 in {False, format == "fp8" and found.native_fp8}:
        for tokens, training in ((64, False), (12288, True)):
            x = empty(tokens, HIDDEN).requires_grad_(training)
            routing = empty(tokens, TOP_K, dtype=torch.int64), empty(tokens, TOP_K)
            outputs = [fused_moe(x, *routing, up, down, Activation(), GemmDispatcher(moe_table, w8a8))]
            if format == "fp8" or not training:
                dense = meta_projection(1, 4096, HIDDEN, format, rank=0 if training else LORA_RANK)
                outputs.append(linear(x, dense, GemmDispatcher(dense_table, w8a8)))
            if training:
                for y in outputs:
                    y.backward(torch.empty_like(y))


def launch_paged_attention(found):
    for stored in {torch.bfloat16, E4M3 if found.native_fp8 else torch.bfloat16}:
        layer = LayerCacheSpec(0, 4, 128, 128, stored)
        pool = KVCachePool(48 * layer.nbytes, empty(1, dtype=torch.int64))
        for query_len in (1, 512):
            metadata = AttentionMetadata(
                *(empty(*size, dtype=torch.int32) for size in ((8, 64), (8,), (9,))), query_len
            )
            if query_len == 1:
                groups = empty(4, 2, dtype=torch.int32)
                metadata = replace(metadata, cascade_groups=groups, prefix_lens=empty(8, dtype=torch.int32))
            query, key, value = (empty(8 * query_len, heads, 128) for heads in (32, 4, 4))
            paged_attention(query, key, value, pool, layer, metadata, 0.1, device_info=found)


def launch_small_kernels(found):
    query = empty(64, 32, 128).requires_grad_()
    key = empty(64, 4, 128).requires_grad_()
    rotated = rope(query, key, empty(64, 128), empty(64, 128), QKNorm(empty(128), empty(128), 1e-6), found)
    torch.autograd.backward(rotated, [torch.empty_like(each) for each in rotated])

    rms_norm(empty(64, HIDDEN), empty(HIDDEN), 1e-6, found)
    fused_add_rms_norm(empty(64, HIDDEN), empty(64, HIDDEN), empty(HIDDEN), 1e-6, found)

    forced_ids = empty(64, TOP_K, dtype=torch.int16)
    topk_weights, _, _ = topk_softmax(empty(64, EXPERTS).requires_grad_(), TOP_K, True, torch.bfloat16, forced_ids)
    topk_weights.backward(torch.empty_like(topk_weights))
    topk(empty(64, EXPERTS, dtype=torch.float32), TOP_K)

    logits = empty(8, VOCAB_SIZE, dtype=torch.float32)
    logsumexp(logits)
    gumbel_max_sample(logits, empty(8, dtype=torch.int64), empty(8, dtype=torch.int32))
    targets = empty(8, dtype=torch.int64)
    for transform in (LogitTransform(), LogitTransform(softcap=30.0)):
        stats = token_stats(logits, targets, transform)
        logits_grad(logits, targets, transform, stats, stats.lse, stats.lse, torch.bfloat16)


class Value(NamedTuple):
    """What is known of a value in the IR."""

    source: str | None  # The kernel argument that it stands for.
    may_overflow: bool  # Whether it holds a row times a row length, computed in 32 bits.


def int32_offsets(ir):
    """Return the large tensors that are indexed with an offset that may overflow, or None if none is indexed."""
    values = {}  # Regions reuse names, so the lines are read in order.
    captured = []
    indexed = []
    for line in ir.splitlines():
        line = re.sub(r" loc\(.*?\)", "", line).strip()
        names = re.findall(r"%[\w#.]+", line)
        mentioned = [values.get(name, Value(name, False)) for name in names]
        assignment = re.match(r"%\w+ = ([\w.]+) ", line)
        if "ttg.warp_specialize" in line:
            captured = mentioned
        elif re.match(r"partition\d", line):
            values |= dict(zip(names, captured, strict=True))
        elif assignment:
            op = assignment[1]
            sources = [operand.source for operand in mentioned[1:]]
            may_overflow = any(operand.may_overflow for operand in mentioned[1:])
            if op == "tt.addptr" and sources[0] in LARGE_TENSORS:
                indexed.append(Value(sources[0], may_overflow))
            if op == "arith.muli" and "i32" in line and ROW_LENGTHS.intersection(sources):
                may_overflow = True
            source = sources[0] if op in ALIASING_OPS or op == "arith.divsi" else None
            values[names[0]] = Value(source, may_overflow and op in PROPAGATING_OPS)
    return sorted({value.source for value in indexed if value.may_overflow}) if indexed else None


def describe(kernel, options):
    facts = {
        "name": kernel.name,
        "shared_memory": kernel.metadata.shared,
        "int32_offsets": int32_offsets(kernel.asm.get("ttir") or kernel.asm["ttgir"]),
        "config": {name: value for name, value in options.items() if name.startswith(("BLOCK", "num_"))},
    }
    print(json.dumps(facts))


if __name__ == "__main__":
    target, device = TARGETS[sys.argv[1]]
    compile_instead_of_launching(target, describe)
    with tempfile.TemporaryDirectory() as no_user_tables:
        for format in sys.argv[2:]:
            launch_gemms(device_info(device), format, Path(no_user_tables))
    launch_paged_attention(device_info(device))
    launch_small_kernels(device_info(device))
