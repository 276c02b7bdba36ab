"""Every kernel compiles for each target, with the tiles that the lookup gives, within the card's shared memory."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

ROOT = Path(__file__).parents[1]
LIMITS = {"8.0": 166_912, "8.9": 101_376, "9.0": 232_448, "10.0": 232_448, "12.0": 101_376, "gfx942": 65_536}
# These index [tokens * top-k, width], which passes 2**31 on a long prompt.
WIDE = {"_matmul", "_lora_grad", "_activation_grad", "_sum_pairs", "_stream"}


def launched_kernels():
    source = "".join(path.read_text(encoding="utf-8") for path in (ROOT / "kernels").glob("*_triton.py"))
    return set(re.findall(r"\b(_\w+)(?:\[|\.run\()", source) + re.findall(r"launch\((_\w+)", source)) & set(
        re.findall(r"@(?:triton|gluon)\.jit.*\ndef (\w+)", source)
    )


@pytest.mark.parametrize("target", LIMITS)
def test_every_kernel_compiles_and_fits(target):
    command = [sys.executable, ROOT / "tests/compile_ahead.py", target, "bf16", "fp8", "nvfp4", "mxfp4"]
    output = subprocess.check_output(command, env={**os.environ, "TRITON_INTERPRET": "0"}, text=True)
    kernels = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
    never_here = {"_round_to_fp8"} if target in ("8.0", "gfx942") else set()
    never_here |= set() if target == "9.0" else {"_stream"}
    assert {kernel["name"] for kernel in kernels} == launched_kernels() - never_here >= WIDE - never_here
    assert [kernel for kernel in kernels if kernel["shared"] > LIMITS[target]] == []
    assert [kernel for kernel in kernels if kernel["name"] in WIDE and kernel["narrow_products"] != []] == []
