"""Device maps for quantized weights."""

from dataclasses import replace

import pytest
import torch
import transformers
from support.published import PUBLISHED, without_quantization, write_published
from support.tiny import DEVICE, token_lists

from trainer_ext import load_model
from trainer_ext.errors import InputError

IDS = torch.tensor(token_lists(12, 12), device=DEVICE)


class Planned(Exception):
    """Stops a load once its device map is known."""


@pytest.mark.parametrize("stored", [True, False], ids=["stored quantized", "quantized on load"])
def test_an_automatic_device_map_goes_by_the_quantized_sizes(stored, tmp_path, monkeypatch):
    published = PUBLISHED["Qwen3-30B-A3B-FP8"] if stored else without_quantization(PUBLISHED["Qwen3-30B-A3B-FP8"])
    write_published(replace(published, config=published.config | {"num_hidden_layers": 8}), tmp_path)
    layer_bytes = 4 * 3 * 64 * 160 + 2 * (64 + 32) * 160

    def stop(*_, device_map, **__):
        raise Planned(device_map)

    def load(layers_per_gpu):
        memory = {0: layers_per_gpu * layer_bytes, 1: layers_per_gpu * layer_bytes, "cpu": 2**30}
        load_model(tmp_path, weight_format="fp8", device_map="auto", max_memory=memory)

    assert load_model(tmp_path, weight_format="fp8", device_map="auto")(IDS).logits.isfinite().all()
    monkeypatch.setattr(transformers.Qwen3MoeForCausalLM, "from_pretrained", stop)
    # Two GPUs with room for 6 layers each hold the 8 only in FP8, and only together.
    with pytest.raises(Planned) as planned:
        load(6)
    places = [planned.value.args[0][f"model.layers.{layer}"] for layer in range(8)]
    assert places == sorted(places) and 3 <= places.count(0) <= 5 and set(places) == {0, 1}
    with pytest.raises(InputError, match=r"offloads model\.layers\.\d.* to cpu"):
        load(3)
