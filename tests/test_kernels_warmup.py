"""After warm-up, no batch size compiles a kernel."""

import ast
import gc
import inspect
import itertools
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.kernel_cases import H100_INFO, MoECase, make_dispatcher, random_projection

from trainer_ext.kernels.gemm.config import DENSE, DOWN, UP, W8A8_ROLES, LayerShape
from trainer_ext.platforms import ops

pytest.importorskip("triton")
import triton

from trainer_ext.kernels.warmup import TOKEN_COUNTS, warmup


@pytest.mark.parametrize("role", [UP, DOWN, DENSE, *W8A8_ROLES.values()], ids=lambda role: role.name)
def test_the_token_counts_meet_every_config_of_an_fp8_model_on_hopper(role):
    shape = LayerShape(0, 2048, 4096, "fp8") if role.dense else LayerShape(128, 768, format="fp8")
    projection = random_projection(shape.num_experts or 1, 2048, 4096, 16, torch.bfloat16, "fp8", device="meta")
    gemm = make_dispatcher(shape, device_info=H100_INFO)
    top_k = 1 if role.dense else 8

    def configs(token_counts):
        return {gemm.select(role, tokens * top_k, torch.bfloat16, projection) for tokens in token_counts}

    assert configs(range(1, 3000)) == configs(TOKEN_COUNTS)


def test_threads_parse_safely_during_warm_up():
    """Triton's compile threads parse source. In early Python 3.11, a collection that yields the GIL breaks that."""
    source = inspect.getsource(ast)
    collections = []

    def yield_the_gil(phase, info):
        collections.append(phase)
        time.sleep(1e-4)

    def parse(depth):
        return parse(depth - 1) if depth else ast.parse(source)

    def op(x):
        if len(x) == 1:
            gc.callbacks.append(yield_the_gil)
            try:
                with ThreadPoolExecutor(4) as threads:
                    list(threads.map(parse, range(8)))
            finally:
                gc.callbacks.remove(yield_the_gil)
        return x

    warmup(op, torch.empty(1, 8))
    assert collections == []
    assert gc.isenabled()


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["plain", "fp8"])
def test_new_batch_sizes_compile_nothing(format, monkeypatch):
    def step(tokens):
        case = MoECase.random(tokens, 16, 8, 512, 256, (16, 16), torch.bfloat16, format)
        projection = random_projection(1, 512, 512, 16, torch.bfloat16, format)
        padding = torch.arange(tokens, device=case.x.device)[:, None] >= tokens - 2
        for training, padding_mask in itertools.product((False, True), (None, padding)):
            with torch.set_grad_enabled(training):
                x = ops.linear(case.x, projection)
                y = ops.fused_moe(x, *case.operands[1:], padding_mask=padding_mask)
        y.backward(torch.ones_like(y))

    step(7)
    compiled = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **call: compiled.append(call["repr"]))
    for tokens in (1, 16, 100, 129, 1000, 5001):
        step(tokens)
    assert compiled == []
