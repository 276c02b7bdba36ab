"""Compile every kernel for a GPU that need not be here, and print one JSON line for each.

The launchers run on meta tensors, so the kernels get the configs, arguments and alignment hints of a real run.
Usage: python compile_ahead.py TARGET [AREA ...], where an area is a module of `compile_cases`
"""

import importlib
import json
import pkgutil
import re
import sys
from types import SimpleNamespace
from typing import NamedTuple

import compile_cases
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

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
# The kernels' arguments that have a row for each token or pair, and those that give the length of such a row.
LARGE_TENSORS = {f"%{name}_ptr" for name in ("x", "x_fp8", "out", "preact", "partials", "grad_hidden", "grad_preact")}
ROW_LENGTHS = {"%K", "%N"}
# IR operations whose result stands for their first operand, and those that also pass on an overflow.
ALIASING_OPS = {"tt.splat", "tt.broadcast", "tt.expand_dims", "tt.addptr", "ttg.convert_layout"}
PROPAGATING_OPS = ALIASING_OPS | {"arith.addi", "arith.muli", "arith.extsi"}


def compile_instead_of_launching(target, report, every_variant=True):
    """Without `every_variant`, a kernel with no matmul is compiled once: its variants do not depend on the target."""
    driver = SimpleNamespace(
        get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda _: 0
    )
    triton.runtime.driver.set_active(driver)
    run = JITFunction.run
    done = set()

    def compile_only(self, *args, grid, warmup, **options):
        if self.fn in done:
            return
        kernel = run(self, *args, grid=grid, warmup=True, **options)
        report(kernel, options)
        if not every_variant and "tt.dot" not in kernel.asm["ttir"]:
            done.add(self.fn)

    JITFunction.run = compile_only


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
    found = device_info(device)
    compile_instead_of_launching(target, describe, every_variant=found.hopper)
    for area in sys.argv[2:] or [module.name for module in pkgutil.iter_modules(compile_cases.__path__)]:
        importlib.import_module(f"compile_cases.{area}").launch_kernels(found)
