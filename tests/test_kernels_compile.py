"""Every kernel compiles for each target, with the configs that it would get there, within the card's shared memory."""

import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

pytest.importorskip("triton")

ROOT = Path(__file__).parents[1]
SHARED_MEMORY = {"9.0": 232_448, "8.0": 166_912, "8.9": 101_376, "10.0": 232_448, "12.0": 101_376, "gfx942": 65_536}
WITHOUT_NATIVE_FP8 = ("8.0", "gfx942")
# These index [tokens * top_k, N], which passes 2**31 on a long prompt.
NEED_INT64_OFFSETS = {
    "_grouped_gemm_kernel",
    "_hopper_gemm_kernel",
    "_lora_grad_kernel",
    "_activation_backward_kernel",
    "_finish_sum_kernel",
}


def kernels_in_the_source():
    """Return the names of the JIT functions that the package launches."""
    source = "".join(path.read_text(encoding="utf-8") for path in (ROOT / "kernels").rglob("*.py"))
    jit_functions = re.findall(r"@(?:triton|gluon)\.jit.*?\ndef (\w+)", source, re.DOTALL)
    launched = re.findall(r"\b(_\w+)(?:\[|\.run\()", source) + re.findall(r"launch\(\s*(_\w+)", source)
    return set(jit_functions) & set(launched)


def compile_for(target):
    command = [sys.executable, ROOT / "tests/support/compile_ahead.py", target]
    output = subprocess.check_output(command, env={**os.environ, "TRITON_INTERPRET": "0"}, text=True)
    return [json.loads(line) for line in output.splitlines() if line.startswith("{")]


@pytest.fixture(scope="module")
def compilations(request):
    """The selected targets, compiling side by side: xdist gives this whole file to one worker."""
    targets = [item.callspec.params["target"] for item in request.session.items if item.module is request.module]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        yield {target: pool.submit(compile_for, target) for target in targets}


@pytest.mark.slow
@pytest.mark.parametrize("target", SHARED_MEMORY)
def test_every_kernel_compiles_and_fits(target, compilations):
    compiled = compilations[target].result()

    expected = kernels_in_the_source()
    assert expected >= NEED_INT64_OFFSETS
    if target in WITHOUT_NATIVE_FP8:
        expected.remove("_quantize_activations_kernel")
    if target != "9.0":
        expected -= {"_hopper_gemm_kernel", "_register_gemm_kernel", "_wgmma_gemm_kernel"}
    assert {kernel["name"] for kernel in compiled} == expected
    assert [kernel for kernel in compiled if kernel["shared_memory"] > SHARED_MEMORY[target]] == []
    assert [
        kernel for kernel in compiled if kernel["name"] in NEED_INT64_OFFSETS and kernel["int32_offsets"] != []
    ] == []
