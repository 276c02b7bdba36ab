"""The Hopper GEMM's 4-bit weights: the value of each one. Without that GPU, its PTX is evaluated in PyTorch."""

import re

import pytest
import torch
from support.kernel_cases import DEVICE, DEVICE_INFO, nan_filled_memory  # noqa: F401

from trainer_ext.kernels.gemm.config import DENSE, DENSE_GRAD
from trainer_ext.kernels.gemm.hopper.support import configs_for
from trainer_ext.kernels.operands import Projection, Weight
from trainer_ext.kernels.quant.quant_ref import E2M1_VALUES, E4M3, SCALE_BLOCKS

pytest.importorskip("triton")
from trainer_ext.kernels.gemm.dispatch import begin_gemm, gemm_problem
from trainer_ext.kernels.gemm.hopper import fp4

BF16 = torch.bfloat16
CODES = torch.tensor([*E2M1_VALUES, *(-value for value in E2M1_VALUES)])
# Every finite E4M3 scale, and the E8M0 scales from 2**-101 to 2**25.
STORED_SCALES = {"nvfp4": (0, 127), "mxfp4": (26, 153)}
formats = pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])


def expected_values(format, codes, stored_scales, global_scale):
    """The value that every kernel gives a weight: the scale is rounded to bf16, and so is its product with the code."""
    if format == "nvfp4":
        scales = stored_scales.to(torch.uint8).view(E4M3).float() * global_scale
    else:
        scales = torch.exp2(stored_scales.double() - 127)
    return CODES.to(codes.device, BF16)[codes.long()] * scales.to(BF16)


def as_float(bits, dtype):
    return bits.to({1: torch.uint8, 2: torch.int16, 4: torch.int32}[dtype.itemsize]).view(dtype)


def as_bits(values):
    return values.view({2: torch.int16, 4: torch.int32}[values.itemsize]).long() % 256**values.itemsize


def prmt(first, second, selector):
    result = 0
    for place in range(4):
        choice = selector >> 4 * place
        byte = (first | second << 32) >> 8 * (choice & 7) & 255
        result |= torch.where(choice & 8 > 0, 255 * (byte >> 7), byte) << 8 * place
    return result


def in_halves(operation):
    return lambda *operands: sum(as_bits(operation(half, *operands)) << 16 * half for half in range(2))


INSTRUCTIONS = {
    "mov.b32": lambda a: a,
    "shl.b32": lambda a, b: a << b,
    "and.b32": lambda a, b: a & b,
    "add.u32": lambda a, b: a + b,
    "mad.lo.u32": lambda a, b, c: a * b + c,
    "prmt.b32": prmt,
    "cvt.u16.u32": lambda a: a & 0xFFFF,
    "cvt.f32.f16": lambda a: as_bits(as_float(a, torch.float16).float()),
    "mul.rn.f32": lambda a, b: as_bits(as_float(a, torch.float32) * as_float(b, torch.float32)),
    "cvt.rn.f16x2.e4m3x2": in_halves(lambda half, a: as_float(a >> 8 * half, E4M3).half()),
    "cvt.rn.bf16x2.f32": in_halves(lambda half, high, low: as_float((low, high)[half], torch.float32).to(BF16)),
    "mul.rn.bf16x2": in_halves(lambda half, a, b: as_float(a >> 16 * half, BF16) * as_float(b >> 16 * half, BF16)),
}


def evaluate(asm, *operands):
    """Run inline PTX on the bits of its operands, each in an int64, and return those of its result."""
    registers = {f"${number}": torch.as_tensor(bits) for number, bits in enumerate(operands, 1)}
    for statement in asm.value.strip("{}").split(";")[:-1]:
        name, *names = re.findall(r"[\w.$]+", statement)
        if "{" in statement:
            low, high, both = names
            registers |= {low: registers[both] & 0xFFFF, high: registers[both] >> 16}
        elif name != ".reg":
            values = [torch.tensor(int(each, 0)) if each[0].isdigit() else registers[each] for each in names[1:]]
            registers[names[0]] = INSTRUCTIONS[name](*values) & 0xFFFFFFFF
    return registers["$0"]


@formats
@pytest.mark.parametrize("transposed", [False, True])
def test_the_ptx_gives_each_code_and_scale_the_value_of_the_other_kernels(format, transposed):
    count = 100_000
    torch.manual_seed(0)
    codes = torch.randint(16, (count, 8))
    words = (codes << 4 * torch.arange(8)).sum(1)
    scale_bytes = torch.randint(*STORED_SCALES[format], (2, count, 4))
    chosen_bytes = torch.randint(4, (2, count))
    global_scales = torch.rand(2, count) * 1e-3 + 1e-6
    operands = *(scale_bytes << 8 * torch.arange(4)).sum(2), *chosen_bytes
    if format == "nvfp4":
        scales = evaluate(fp4.CONVERT_E4M3, *operands, *as_bits(global_scales * fp4.SCALE_FACTOR.value))
    else:
        scales = evaluate(fp4.CONVERT_E8M0, *operands)
    stored_scales = scale_bytes.gather(2, chosen_bytes[..., None])[..., 0]

    for index in range(4):
        if transposed:
            places = [index, index + 4]
            selector = fp4.FIRST_NIBBLES + fp4.NEXT_BYTE * (index // 2) + fp4.HIGH_NIBBLES * (index % 2)
            pair = evaluate(fp4.DEQUANTIZE_NIBBLE, words, selector.value, selector.value, scales)
        else:
            places = [2 * index, 2 * index + 1]
            selector = fp4.FIRST_BYTE + fp4.NEXT_BYTE * index
            pair = evaluate(fp4.DEQUANTIZE_BYTE, words, words, selector.value, selector.value, scales)
        values = as_float(torch.stack([pair, pair >> 16]), BF16) * fp4.ACCUMULATOR_SCALE.value
        assert torch.equal(values, expected_values(format, codes[:, places].T, stored_scales, global_scales))


@pytest.mark.gpu
@pytest.mark.skipif(not DEVICE_INFO.hopper, reason="needs a Hopper GPU")
@pytest.mark.usefixtures("nan_filled_memory")
@formats
@pytest.mark.parametrize("role", [DENSE, DENSE_GRAD], ids=lambda role: role.name)
def test_every_tile_multiplies_an_identity_to_the_exact_weight(format, role):
    """The second part starts within a tile, and every other row of MXFP4 scales starts within a word."""
    n, k = 384, 320
    _, group_size = block = SCALE_BLOCKS[format]
    codes = torch.randint(16, (n, k), dtype=torch.uint8, device=DEVICE)
    scales = torch.randint(*STORED_SCALES[format], (n, k // group_size), dtype=torch.uint8, device=DEVICE)
    global_scale = torch.tensor([[3.3e-4, 0.77]], device=DEVICE)
    data = codes[:, ::2] | codes[:, 1::2] << 4
    weight = Weight(data[None], format, scales[None], global_scale if format == "nvfp4" else None, block, parts=2)
    expected = expected_values(
        format, codes, scales.repeat_interleave(group_size, 1), global_scale.T.repeat_interleave(n // 2, 0)
    )
    x = torch.eye(n if role.transposed else k, dtype=BF16, device=DEVICE)
    for config in configs_for(gemm_problem(role, len(x), BF16, Projection(weight), None, DEVICE_INFO)):
        output, finish = begin_gemm(role, x, Projection(weight), None, config, DEVICE_INFO)
        finish()
        assert torch.equal(output.out, expected if role.transposed else expected.T), config
