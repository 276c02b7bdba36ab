"""Compile every kernel for a GPU that need not be here, and print one JSON line for each.

The launchers run on meta tensors, so the kernels get the tiles, arguments and alignment hints of a real
run. Usage: python compile_ahead.py TARGET [FORMAT ...]
"""

import json
import re
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from trainer_ext.backends.capabilities import chip
from trainer_ext.backends.device import Device
from trainer_ext.kernels import (
    draw_triton,
    experts_triton,
    norm_triton,
    pages_triton,
    rotary_triton,
    router_triton,
    top_k_triton,
)
from trainer_ext.kernels.codes import E4M3, encode
from trainer_ext.kernels.operands import Activation, Lora, Projection, Weight
from trainer_ext.kernels.pages import LayerPages, PagedRows, Pool
from trainer_ext.kernels.rotary import Norms
from trainer_ext.kernels.tables import load_tiles
from trainer_ext.kernels.tiles import Shape

TARGETS = {
    "8.0": (GPUTarget("cuda", 80, 32), Device("cuda", "NVIDIA A100-SXM4-80GB", (8, 0))),
    "8.9": (GPUTarget("cuda", 89, 32), Device("cuda", "NVIDIA L40S", (8, 9))),
    "9.0": (GPUTarget("cuda", 90, 32), Device("cuda", "NVIDIA H100 80GB HBM3", (9, 0))),
    "10.0": (GPUTarget("cuda", 100, 32), Device("cuda", "NVIDIA B200", (10, 0))),
    "12.0": (GPUTarget("cuda", 120, 32), Device("cuda", "NVIDIA GeForce RTX 5090", (12, 0))),
    "gfx942": (GPUTarget("hip", "gfx942", 64), Device("rocm", "AMD Instinct MI300X")),
}
EXPERTS, TOP_K, HIDDEN, WIDTH, RANK = 128, 8, 2048, 768, 32
LARGE = {"%x", "%x_codes", "%out", "%pre", "%grad", "%grad_pre", "%wide", "%rows"}
WIDTHS = {"%K", "%N", "%width"}


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def compile_instead_of_launching(target, report):
    nowhere = {"get_current_device": lambda: 0, "get_current_stream": lambda _: 0}
    triton.runtime.driver.set_active(SimpleNamespace(get_current_target=lambda: target, **nowhere))
    run = JITFunction.run

    def compile_only(self, *args, grid, warmup, **options):
        report(run(self, *args, grid=grid, warmup=True, **options), options)

    JITFunction.run = compile_only


def projection(experts, rows, columns, format, parts=1, rank=RANK):
    matrices = empty(experts, rows, columns)
    weight = Weight(matrices) if format == "bf16" else encode(matrices, format, parts)
    return Projection(weight, Lora(empty(experts, rank, columns), empty(experts, rank, rows), 2.0) if rank else None)


def launch_matmuls(found, format, folder):
    """A decode step, and a training step with its backward."""
    up, down = projection(EXPERTS, 2 * WIDTH, HIDDEN, format, 2), projection(EXPERTS, HIDDEN, WIDTH, format)
    expert_tiles, dense_tiles = (
        load_tiles(shape, found, 2, folder)
        for shape in (Shape(EXPERTS, WIDTH, 0, format), Shape(0, 4096, HIDDEN, format))
    )
    for rounded in {False, format == "fp8" and found.native_fp8}:
        for tokens, training in ((64, False), (12288, True)):
            x, ids = empty(tokens, HIDDEN).requires_grad_(training), empty(tokens, TOP_K, dtype=torch.int64)
            run = experts_triton.Launcher(expert_tiles, rounded)
            outputs = [experts_triton.experts(x, ids, empty(tokens, TOP_K), up, down, Activation(), run)]
            if format == "fp8" or not training:
                side = projection(1, 4096, HIDDEN, format, rank=0 if training else RANK)
                outputs.append(experts_triton.dense(x, side, experts_triton.Launcher(dense_tiles, rounded)))
            for y in outputs if training else ():
                y.backward(torch.empty_like(y))


def launch_rollout(found):
    for stored in {torch.bfloat16, E4M3 if found.native_fp8 else torch.bfloat16}:
        layer = LayerPages(0, 4, 128, 128, stored)
        pool = Pool(48 * sum(layer.sizes), empty(1, dtype=torch.int64))
        for new in (1, 512):
            rows = PagedRows(*(empty(*size, dtype=torch.int32) for size in ((8, 64), (8,), (8,), (9,))), new)
            if new == 1:
                rows = replace(rows, bundles=empty(4, 2, dtype=torch.int32), bundled=rows.shared)
            vectors = (empty(8 * new, heads, 128) for heads in (32, 4, 4))
            pages_triton.paged_attention(*vectors, pool, layer, rows, 0.1, chip=found)
    query, key = (empty(64, heads, 128).requires_grad_() for heads in (32, 4))
    norms = Norms(empty(128), empty(128), 1e-6)
    turned = rotary_triton.rotate(query, key, empty(64, 128), empty(64, 128), norms, found)
    norm_triton.rms_norm(empty(64, HIDDEN), empty(HIDDEN), 1e-6, found)
    norm_triton.sum_and_norm(empty(64, HIDDEN), empty(64, HIDDEN), empty(HIDDEN), 1e-6, found)
    torch.autograd.backward(turned, [torch.empty_like(each) for each in turned])
    forced = empty(64, TOP_K, dtype=torch.int16)
    weights = router_triton.route(empty(64, EXPERTS).requires_grad_(), TOP_K, True, torch.bfloat16, forced)[0]
    weights.backward(torch.empty_like(weights))
    top_k_triton.top_k(empty(64, EXPERTS, dtype=torch.float32), TOP_K)
    draw_triton.log_totals(empty(8, 151936, dtype=torch.float32))
    draw_triton.draw(empty(8, 151936, dtype=torch.float32), empty(8, dtype=torch.int64), empty(8, dtype=torch.int32))


def narrow_products(ir):
    """The tensors with a row for each token or pair, into which a row times a width is computed in 32 bits."""
    # Regions reuse names, so the lines are read in order. Of a value we keep its source, and if it is such a product.
    values, captured, offsets = {}, [], []
    for line in ir.splitlines():
        line = re.sub(r" loc\(.*?\)", "", line).strip()
        names = re.findall(r"%[\w#.]+", line)
        operands = [values.get(name, (name, False)) for name in names]
        if "ttg.warp_specialize" in line:
            captured = operands
        elif re.match(r"partition\d", line):
            values |= dict(zip(names, captured, strict=True))
        elif found := re.match(r"%\w+ = ([\w.]+) ", line):
            op, sources, narrow = found[1], [each[0] for each in operands[1:]], any(each[1] for each in operands[1:])
            if op == "tt.addptr" and sources[0] in LARGE:
                offsets.append((sources[0], narrow))
            narrow |= op == "arith.muli" and "i32" in line and bool(WIDTHS.intersection(sources))
            same = op in ("tt.splat", "tt.broadcast", "tt.expand_dims", "tt.addptr", "ttg.convert_layout")
            carried = same or op in ("arith.addi", "arith.muli", "arith.extsi")
            values[names[0]] = sources[0] if same or op == "arith.divsi" else None, narrow and carried
    return sorted({name for name, narrow in offsets if narrow}) if offsets else None


def describe(kernel, options):
    tile = {name: value for name, value in options.items() if name.startswith(("BLOCK", "num_"))}
    facts = {
        "shared": kernel.metadata.shared,
        "narrow_products": narrow_products(kernel.asm.get("ttir") or kernel.asm["ttgir"]),
        "tile": tile,
    }
    print(json.dumps({"name": kernel.name, **facts}))


if __name__ == "__main__":
    target, device = TARGETS[sys.argv[1]]
    compile_instead_of_launching(target, describe)
    for format in sys.argv[2:]:
        launch_matmuls(chip(device), format, Path(tempfile.mkdtemp()))
    launch_rollout(chip(device))
