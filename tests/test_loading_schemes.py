"""Checkpoints that each format's own tool has quantized, against the values that the same tool dequantizes."""

import json
from types import SimpleNamespace

import pytest
import torch
from support.checkpoints import assert_trains_like, write
from support.tiny import tiny
from torch import nn
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Quantize

from trainer_ext import load_model

SIZES = {"hidden_size": 128, "moe_intermediate_size": 256, "head_dim": 64}


def one_layer(shape):
    holder = nn.Sequential(nn.Linear(shape[1], shape[0], bias=False).requires_grad_(False))
    holder[0].weight.normal_(std=0.05)
    return holder


def compressed(scheme, shape):
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    holder = one_layer(shape)
    apply_quantization_config(holder, QuantizationConfig(config_groups={scheme: ["Linear"]}), show_progress=False)
    layer, global_scale = holder[0], None
    args, (rows, columns) = layer.quantization_scheme.weights, (*layer.weight_scale.shape, 1)[:2]
    if hasattr(layer, "weight_global_scale"):
        global_scale = layer.weight_global_scale.copy_(generate_gparam(layer.weight.min(), layer.weight.max()))
    blocks = layer.weight.view(rows, shape[0] // rows, columns, -1)
    scale, _ = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), args, global_scale)
    layer.weight_scale.copy_(scale.view_as(layer.weight_scale))
    compressor = ModelCompressor.from_pretrained_model(holder)
    compressor.compress_model(holder)
    return holder, compressor


@pytest.mark.parametrize("scheme", ["FP8", "FP8_DYNAMIC", "FP8_BLOCK", "NVFP4", "NVFP4A16", "MXFP4A16"])
def test_compressed_tensors(tmp_path, scheme):
    pytest.importorskip("compressed_tensors")

    def store(key, shape):
        holder, compressor = compressed(scheme, shape)
        stored = {key.replace("weight", name): value.clone() for name, value in holder[0].state_dict().items()}
        compressor.decompress_model(holder)
        return stored, holder[0].weight.data.float()

    (tmp_path / "config.json").write_text("{}")
    compressed(scheme, (128, 128))[1].update_config(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    _, reference = write(tmp_path / "model", tiny(**SIZES), store, config)
    # The tool rounds the 4-bit values that it dequantizes to bf16.
    dequantized = load_model(tmp_path / "model", weight_format="bf16")
    torch.testing.assert_close(
        dequantized.state_dict(), reference.state_dict(), atol=0, rtol=2**-7 if "FP4" in scheme else 1e-6
    )
    reference.load_state_dict(dequantized.state_dict())
    assert len(assert_trains_like(tmp_path / "model", reference)) == 8


def modelopt_tensors():
    if not hasattr(torch.jit, "script"):
        pytest.skip("ModelOpt needs TorchScript, which this torch has dropped")
    return pytest.importorskip("modelopt.torch.quantization.qtensor")


def test_modelopt_nvfp4(tmp_path):
    quantizer = modelopt_tensors().NVFP4QTensor

    def store(key, shape):
        quantized, scale, global_scale = quantizer.quantize(one_layer(shape)[0].weight.data, 16)
        values = quantized.dequantize(torch.float32, scale=scale, double_scale=global_scale, block_sizes={-1: 16})
        return {key: quantized._quantized_data, f"{key}_scale": scale, f"{key}_scale_2": global_scale}, values

    _, reference = write(tmp_path, tiny(**SIZES), store, {"quant_method": "modelopt", "quant_algo": "NVFP4"})
    assert len(assert_trains_like(tmp_path, reference)) == 8


@pytest.mark.parametrize(("algorithm", "axis"), [("FP8", None), ("FP8_PER_CHANNEL_PER_TOKEN", 0)])
def test_modelopt_fp8(tmp_path, algorithm, axis):
    quantizer = modelopt_tensors().FP8QTensor

    def store(key, shape):
        quantized, scale = quantizer.quantize(one_layer(shape)[0].weight.data, axis=axis)
        return {key: quantized._quantized_data, f"{key}_scale": scale.squeeze()}, quantized.dequantize(scale=scale)

    _, reference = write(tmp_path, tiny(**SIZES), store, {"quant_method": "modelopt", "quant_algo": algorithm})
    assert len(assert_trains_like(tmp_path, reference)) == 8


def test_the_block_fp8_of_transformers(tmp_path):
    config = FineGrainedFP8Config()
    quantizer = Fp8Quantize(SimpleNamespace(quantization_config=config))

    def store(key, shape):
        stored = quantizer.convert({key: [one_layer(shape)[0].weight.data]})
        return stored, stored[key].float() * torch.kron(stored[f"{key}_scale_inv"], torch.ones(128, 128))

    _, reference = write(tmp_path, tiny(**SIZES), store, config.to_dict())
    assert len(assert_trains_like(tmp_path, reference)) == 8
