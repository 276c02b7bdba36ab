"""Which GEMM kernel and config a projection gets, and what is launched around it. No kernel runs here."""

from dataclasses import replace

import pytest
import torch
from support.kernel_cases import H100_INFO, SWIGLU, make_dispatcher, random_projection, recorded_launches

from trainer_ext.kernels.gemm.config import DENSE, DENSE_GRAD, ROLES, GemmConfig, LayerShape

BF16 = torch.bfloat16
L40S_INFO = replace(H100_INFO, name="NVIDIA L40S", shared_memory=101_376, hopper=False)
EXPERTS = 128


def select(role_name, m, format="plain", n=1536, k=2048, dtype=BF16, device_info=H100_INFO, rank=16, bias=False):
    role = ROLES[role_name]
    num_experts = 0 if role.dense else EXPERTS
    projection = random_projection(num_experts or 1, n, k, rank, dtype, format, bias=bias, device="meta")
    shape = LayerShape(num_experts, n, k, format.replace("plain", "bf16"))
    activation = SWIGLU if role_name in ("up", "up_a8") else None
    return make_dispatcher(shape, device_info=device_info).select(role, m, dtype, projection, activation)


@pytest.mark.parametrize(
    ("role", "layer", "limit", "kernel_above"),
    [
        ("dense", {}, 128, "hopper"),
        ("dense", {"format": "fp8"}, 64, "hopper"),
        ("dense", {"format": "fp8", "n": 2048, "k": 4096}, 256, "hopper"),
        ("dense_a8", {"format": "fp8"}, 128, "hopper"),
        ("dense", {"format": "nvfp4"}, 128, "hopper"),
        ("dense", {"format": "fp8", "bias": True}, 64, "hopper"),
        ("dense", {"format": "fp8", "device_info": L40S_INFO, "n": 8192}, 128, "grouped"),
        ("dense", {"dtype": torch.float16}, 320, "grouped"),
    ],
)
def test_a_dense_layer_takes_split_k_up_to_a_limit(role, layer, limit, kernel_above):
    kernels = [select(role, m, **layer).kernel for m in (1, limit, limit + 1)]
    assert kernels == ["split_k", "split_k", kernel_above]


@pytest.mark.parametrize(
    ("n", "k", "kernel"),
    [(8192, 2048, "hopper"), (5120, 768, "hopper"), (5120, 2048, "split_k"), (2048, 512, "split_k")],
)
def test_a_wide_fp8_layer_decodes_without_a_split(n, k, kernel):
    assert select("dense", 64, "fp8", n, k).kernel == kernel
    assert select("dense", 64, "fp8", n, k, device_info=L40S_INFO).kernel == "split_k"


def test_split_k_is_not_for_experts_gradients_or_fp32():
    assert select("down", 8, device_info=L40S_INFO).kernel == "grouped"
    assert select("dense_grad", 8, device_info=L40S_INFO).kernel == "grouped"
    assert select("dense", 8, dtype=torch.float32).kernel == "grouped"


@pytest.mark.parametrize(
    ("role", "format", "limit", "tile_up_to_it", "tile_above"),
    [
        ("up", "plain", 24 * EXPERTS, (32, 128, 128), (128, 256, 64)),
        ("up", "fp8", 8 * EXPERTS, (16, 128, 128), (32, 256, 128)),
        ("up", "nvfp4", 8 * EXPERTS + 255, (16, 128, 256), (32, 128, 256)),
        ("down", "mxfp4", 56 * EXPERTS - 1, (64, 256, 128), (128, 256, 128)),
        ("down", "fp8", 32 * EXPERTS, (32, 256, 128), (128, 256, 128)),
        ("up_a8", "fp8", 24 * EXPERTS, (32, 128, 128), (128, 128, 128)),
        ("down_a8", "fp8", 96 * EXPERTS, (128, 128, 128), (128, 256, 128)),
        ("dense", "plain", 1024, (64, 128, 64), (128, 256, 64)),
        ("dense", "fp8", 192, (64, 128, 128), (128, 128, 128)),
        ("dense", "fp8", 1024, (128, 128, 128), (128, 256, 128)),
        ("dense_a8", "fp8", 1024, (128, 128, 128), (128, 128, 128)),
        ("up_grad", "fp8", 1, (128, 256, 128), (128, 256, 128)),
        ("dense_grad", "plain", 1, (128, 256, 64), (128, 256, 64)),
    ],
)
def test_the_hopper_kernels_tile_grows_with_the_rows(role, format, limit, tile_up_to_it, tile_above):
    for m, tile in ((limit, tile_up_to_it), (limit + 1, tile_above)):
        config = select(role, m, format)
        assert (config.kernel, config.block_m, config.block_n, config.block_k) == ("hopper", *tile)


@pytest.mark.parametrize(
    "layer",
    [{"device_info": L40S_INFO}, {"format": "mxfp4", "k": 2080}, {"n": 1600}, {"dtype": torch.float16}],
    ids=lambda layer: next(iter(layer)),
)
def test_what_the_hopper_kernel_cannot_run_goes_to_the_grouped_one(layer):
    assert select("up", 4096).kernel == "hopper"
    assert select("up", 4096, **layer).kernel == "grouped"


@pytest.mark.parametrize(
    ("role", "m", "n", "k", "block_n"),
    [
        ("up", 2048, 1408, 2816, 128),
        ("down", 2048, 2816, 704, 256),
        ("down", 2048, 2688, 1856, 128),
        ("down", 2048, 384, 2048, 128),
        ("down_grad", 10**5, 2816, 704, 256),
        ("down_a8", 10**5, 2816, 704, 128),
        ("dense", 5000, 576, 2048, 256),
    ],
)
def test_the_hopper_kernel_takes_widths_that_end_within_a_tile(role, m, n, k, block_n):
    config = select(role, m, "fp8", n, k)
    assert (config.kernel, config.block_n) == ("hopper", block_n)


QUANTIZE = "_quantize_activations_kernel"
GROUPED = "_grouped_gemm_kernel"


@pytest.mark.parametrize(
    ("role", "m", "format", "config", "first_phase", "second_phase"),
    [
        pytest.param(DENSE, 500, "plain", None, [GROUPED], ["_hopper_gemm_kernel"], id="hopper"),
        pytest.param(DENSE, 500, "fp8", None, [QUANTIZE, GROUPED], ["_hopper_gemm_kernel"], id="w8a8"),
        pytest.param(DENSE_GRAD, 500, "fp8", None, [GROUPED], ["_hopper_gemm_kernel"], id="gradient-is-not-quantized"),
        pytest.param(DENSE, 5, "plain", None, [GROUPED, GROUPED, "_split_k_reduce_kernel"], [], id="split-k"),
        pytest.param(DENSE, 5, "plain", GemmConfig(32, 64, 64, 4, 3), [GROUPED], [], id="fused-shrink"),
        pytest.param(DENSE, 5, "plain", GemmConfig(64, 64, 64, 4, 3), [GROUPED], [GROUPED], id="separate-shrink"),
    ],
)
def test_the_first_phase_ends_with_the_lora_shrink(role, m, format, config, first_phase, second_phase):
    projection = random_projection(1, 256, 256, 16, BF16, format, device="meta").with_contiguous_lora(BF16)
    shape = LayerShape(0, 256, 256, format.replace("plain", "bf16"))
    gemm = make_dispatcher(shape, config, fp8_activations=True, device_info=H100_INFO)
    from trainer_ext.kernels.gemm.dispatch import begin_gemm

    with recorded_launches(run=False) as launches:
        x = torch.empty(m, 256, dtype=BF16, device="meta")
        role = gemm.role_for(role, projection)
        _, finish = begin_gemm(role, x, projection, None, gemm.select(role, m, BF16, projection), H100_INFO)
        assert launches == first_phase
        finish()
    assert launches == first_phase + second_phase
