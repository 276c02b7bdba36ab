"""Write small quantized checkpoints in the published layouts, each with a float model of the same values."""

import copy
import json
import math
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

from support.parity import check_logits_and_gradients
from support.published import E4M3
from support.tiny import (
    DEVICE,
    adapter_weights,
    forward_logprobs,
    lora,
    pair,
    saved,
    token_lists,
)
from trainer_ext import generate, load_model
from trainer_ext.layers.quantized_tensor import QuantizedTensor

WIDE = {"hidden_size": 160, "moe_intermediate_size": 192}
EXPERT = "model.layers.1.mlp.experts.2.up_proj"
BLOCK_FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}


def block_fp8(key, shape):
    """A writer like those of `published.py`, but with the scales in bf16."""
    rows, columns = shape
    data = (100 * torch.randn(shape)).clamp(-448, 448).to(E4M3)
    scale = ((0.5 + torch.rand(math.ceil(rows / 128), math.ceil(columns / 128))) * 7e-4).bfloat16()
    values = data.float() * scale.float().repeat_interleave(128, 0).repeat_interleave(128, 1)[:rows, :columns]
    return {key: data, f"{key}_scale_inv": scale}, values


def write(folder, model, store, config, chosen=lambda key: "proj" in key and "0.self_attn" not in key):
    """A checkpoint in two shards that split a layer's experts, and a float model of the same values."""
    saved(folder, model)
    floats = load_file(folder / "model.safetensors")
    tensors = {}
    for key, value in floats.items():
        stored, floats[key] = store(key, value.shape) if chosen(key) and value.ndim > 1 else ({key: value}, value)
        tensors |= stored
    save_file(floats, folder / "model.safetensors", {"format": "pt"})
    reference = transformers.AutoModelForCausalLM.from_pretrained(
        folder, experts_implementation="eager", use_kernels=False
    )
    reference = copy.deepcopy(reference).to(DEVICE)
    (folder / "model.safetensors").unlink()
    write_shards(folder, tensors)
    edit_config(folder, quantization_config=config)
    return tensors, reference


def write_shards(folder, tensors):
    places = {key: f"part-{index % 2}.safetensors" for index, key in enumerate(tensors)}
    for name in set(places.values()):
        save_file({key: tensors[key] for key in tensors if places[key] == name}, folder / name, {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))


def edit_config(folder, **changes):
    path = Path(folder, "config.json")
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


def assert_trains_like(folder, reference, config=None):
    config = config or lora(target_modules=["o_proj"])
    _, stock = pair(reference, config)
    ours = load_model(folder, config, use_kernels=False)
    ours.load_state_dict(adapter_weights(stock), strict=False)
    check_logits_and_gradients(ours, stock)
    (prompt,) = token_lists(9)
    out = generate(ours, [prompt], max_new_tokens=5)
    wanted = forward_logprobs(stock, prompt, out.completion_ids[0])
    torch.testing.assert_close(torch.tensor(out.logprobs[0]), wanted, atol=3e-4, rtol=0)
    return {name: p.stored for name, p in ours.named_parameters() if isinstance(p, QuantizedTensor)}
