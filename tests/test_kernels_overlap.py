"""The overlap of the experts' two projections, which takes a Hopper GPU to run."""

import pytest
import torch
from support.kernel_cases import (
    DEVICE_INFO,
    H100_INFO,
    SWIGLU,
    TOLERANCE,
    MoECase,
    make_dispatcher,
    recorded_launches,
    relative_error,
)

from trainer_ext.kernels.gemm.config import LayerShape, table_format
from trainer_ext.kernels.operands import Activation

pytest.importorskip("triton")
from trainer_ext.kernels.moe import projections
from trainer_ext.kernels.moe.permute import moe_permute, moe_sum

BF16 = torch.bfloat16
EXPERTS = 64
TOP_K = 4


def begin(case, x, topk_ids, device_info=DEVICE_INFO, fp8_activations=False):
    shape = LayerShape(EXPERTS, case.down.weight.shape[2], format=table_format(case.down.weight.format, BF16))
    gemm = make_dispatcher(shape, fp8_activations=fp8_activations, device_info=device_info)
    sorted_tokens = moe_permute(topk_ids, EXPERTS, device_info)
    return sorted_tokens, *projections.begin_projections(x, sorted_tokens, case.up, case.down, case.activation, gemm)


def contiguous_case(tokens, hidden, intermediate, ranks, format, activation=SWIGLU, **options):
    case = MoECase.random(tokens, EXPERTS, TOP_K, hidden, intermediate, ranks, BF16, format, activation, **options)
    case.up, case.down = (each.with_contiguous_lora(BF16) for each in (case.up, case.down))
    return case


@pytest.mark.parametrize(
    ("tokens", "fp8_activations", "overlaps"), [(8, False, True), (8, True, False), (4096, False, False)]
)
def test_small_batches_overlap_unless_activations_are_quantized(tokens, fp8_activations, overlaps):
    case = contiguous_case(tokens, 512, 256, (16, 16), "fp8", device="meta")
    with recorded_launches(run=False, arguments=True) as launches:
        begin(case, case.x, case.topk_ids, H100_INFO, fp8_activations)[-1]()
    up, down = (arguments for name, arguments in launches if name == "_hopper_gemm_kernel")
    assert (up["out_ready_ptr"] is not None) == (down["input_ready_ptr"] is not None) == overlaps
    assert (up["tile_counter_ptr"] is not down["tile_counter_ptr"]) == overlaps


@pytest.mark.gpu
@pytest.mark.skipif(not DEVICE_INFO.hopper, reason="needs a Hopper GPU")
@pytest.mark.parametrize(
    ("format", "activation", "tokens", "intermediate", "ranks"),
    [
        ("fp8", SWIGLU, 40, 768, (16, 16)),
        ("fp8", Activation("gelu_tanh"), 300, 704, (0, 0)),
        ("nvfp4", SWIGLU, 8, 768, (2, 2)),
        ("plain", Activation("relu2", "ungated"), 40, 928, (16, 100)),
        ("mxfp4", Activation("silu", "interleaved", 1.702, 7.0, up_offset=1.0), 100, 960, (0, 3)),
    ],
)
@torch.no_grad()
def test_overlapped_projections_give_the_bits_of_serial_ones(
    format, activation, tokens, intermediate, ranks, monkeypatch
):
    """Only a graph launches them closely enough. Its calls reuse memory, so an early read finds another input's."""
    case = contiguous_case(tokens, 2048, intermediate, ranks, format, activation)
    case.topk_ids[1:, 0] = 7  # One expert takes several tiles, and one pair is skipped.
    case.topk_ids[0, 0] = EXPERTS
    inputs = [(case.x * (1 + shift), (case.topk_ids + shift) % (EXPERTS + 1)) for shift in range(6)]

    def run(x, topk_ids):
        sorted_tokens, _, down_output, finish = begin(case, x, topk_ids)
        finish()
        out = torch.empty_like(x)
        moe_sum(down_output.out, topk_ids, case.topk_weights, sorted_tokens, out, DEVICE_INFO)
        return out, sorted_tokens

    with monkeypatch.context() as serial:
        serial.setattr(projections, "MIN_TOKENS_FOR_OVERLAP", tokens + 1)
        expected = torch.stack([run(*each)[0] for each in inputs])
    assert relative_error(expected[0], case.run_naive()) < TOLERANCE[BF16]

    _, sorted_tokens = run(*inputs[0])
    rows = sorted_tokens.expert_offsets.diff()
    assert torch.equal(sorted_tokens.overlap_counters[:2], torch.stack([rows * intermediate, rows * ranks[1]]))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        actual = torch.stack([run(*each)[0] for each in inputs])
    for _ in range(200):
        graph.replay()
        assert torch.equal(actual, expected)
