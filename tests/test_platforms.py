"""The capability table and the safe defaults, on devices that are described and not here."""

import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from support.checkpoints import BLOCK_FP8, EXPERT, WIDE, assert_trains_like, block_fp8, write
from support.tiny import lora, saved, tiny

from trainer_ext import apply_safe_defaults, load_model
from trainer_ext.loading import base as loading
from trainer_ext.platforms import env as defaults
from trainer_ext.platforms.capabilities import capability, choose_backend, require_fp8_hardware
from trainer_ext.platforms.device import Device, detect
from trainer_ext.platforms.formats import FORMATS

ROOT = Path(__file__).parents[1]
NUMBERS = [(8, 0), (8, 6), (8, 9), (9, 0), (10, 0), (10, 3), (11, 0), (12, 0), (12, 1)]
GPUS = [*(Device("cuda", "Card", number) for number in NUMBERS), Device("rocm", "MI300X"), Device("xpu", "Arc B580")]
NO_DEEPGEMM = {"VLLM_USE_DEEP_GEMM": "0", "TRANSFORMERS_DISABLE_DEEPGEMM_LINEAR": "1"}


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch):
    monkeypatch.setattr(os, "environ", {k: v for k, v in os.environ.items() if "DEEP" not in k})


def pretend(monkeypatch, device):
    for module in (defaults, loading):
        monkeypatch.setattr(module, "detect", lambda _: device)


@pytest.mark.parametrize("device", GPUS, ids=str)
def test_every_gpu_runs_every_format_and_a_refusal_names_what_fits(device, caplog):
    assert {choose_backend(device, format).backend for format in FORMATS} == {"triton"}
    assert not caplog.text
    if device.capability in (None, (8, 0), (8, 6)):
        assert "weights are dequantized" in choose_backend(device, "fp8").reason
        with pytest.raises(ValueError, match=rf"{re.escape(str(device))}.*Use fp8_activations=false"):
            require_fp8_hardware(device, "fp8_activations", "fp8_activations=false")
    else:
        require_fp8_hardware(device, "fp8_activations", "fp8_activations=false")


def test_a_choice_that_cannot_work_is_refused_before_loading(tmp_path, monkeypatch):
    saved(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    pretend(monkeypatch, Device("cuda", "NVIDIA A100", (8, 0)))
    with pytest.raises(ValueError, match=r"NVIDIA A100 \(cuda 8.0\)"):
        load_model(tmp_path, lora(), weight_format="fp8", fp8_activations=True)


@pytest.mark.parametrize("number", [(10, 9), (13, 0)])
def test_an_unknown_gpu_inherits_nothing_and_says_so_once(number, caplog):
    device = Device("cuda", "Future", number)
    assert all("portable" in choose_backend(device, format).reason for format in FORMATS)
    assert not (capability(device).native_fp8 or defaults.safe_defaults(device, "fp8"))
    assert caplog.text.count("not in the capability table") == 1


@pytest.mark.parametrize(
    "device", [Device("cpu", "CPU"), Device("cuda", "T4", (7, 5)), Device("xpu", "Arc", triton=False)]
)
def test_the_pytorch_reference_runs_where_the_kernels_cannot(device):
    assert {choose_backend(device, format).backend for format in FORMATS} == {"torch"}


@pytest.mark.parametrize("device", [*GPUS, Device("cpu", "CPU")], ids=str)
def test_deepgemm_is_turned_off_only_for_fp8_on_gpus_that_have_it(device, monkeypatch):
    pretend(monkeypatch, device)
    before = dict(os.environ)
    assert apply_safe_defaults("bf16") == {} and os.environ == before
    expected = NO_DEEPGEMM if device.capability and device.capability[0] in (9, 10, 12) else {}
    assert apply_safe_defaults() == expected and os.environ == before | expected


def test_a_value_that_the_user_set_wins(monkeypatch):
    pretend(monkeypatch, Device("cuda", "NVIDIA B200", (10, 0)))
    os.environ["VLLM_MOE_USE_DEEP_GEMM"] = "1"
    assert "VLLM_USE_DEEP_GEMM" not in apply_safe_defaults() | os.environ
    os.environ["VLLM_USE_DEEP_GEMM"] = "1"
    assert apply_safe_defaults()["VLLM_USE_DEEP_GEMM"] == os.environ["VLLM_USE_DEEP_GEMM"] == "1"


def test_deepgemm_is_not_touched_on_a_b200_that_has_it(tmp_path, monkeypatch):
    (tmp_path / "deep_gemm.py").write_text("raise AssertionError('DeepGEMM was imported')")
    monkeypatch.syspath_prepend(tmp_path)
    pretend(monkeypatch, Device("cuda", "NVIDIA B200", (10, 0)))
    tensors, reference = write(tmp_path / "model", tiny(**WIDE), block_fp8, BLOCK_FP8)
    stored = assert_trains_like(tmp_path / "model", reference)
    assert NO_DEEPGEMM.items() <= os.environ.items()
    scales = tensors[f"{EXPERT}.weight_scale_inv"].float()
    assert (scales.log2() % 1).all()
    assert torch.equal(
        stored["base_model.model.model.layers.1.mlp.experts.base_layer.base_layer.gate_up_proj"]
        .scale[2, 2:]
        .float()
        .cpu(),
        scales,
    )


def test_only_the_capability_table_compares_capabilities():
    files = [*(ROOT / "trainer_ext").rglob("*.py"), *(ROOT / "kernels").rglob("*.py")]
    pattern = r"get_device_capability|\.major\b|\.capability(\[\d\])? *([<>]|[=!]=| in )"
    assert {f.name for f in files if re.search(pattern, f.read_text(encoding="utf-8"))} == {
        "capabilities.py",
        "device.py",
    }


WITHOUT_CUDA = """
import sys, torch
if sys.argv[1] == "no-triton":
    sys.modules["triton"] = None

def refuse():
    raise AssertionError("a driver was asked")

for api in (torch.cuda, torch.xpu):
    api.is_available = lambda: False
    for name in ("current_device", "get_device_capability", "get_device_name", "get_device_properties", "init",
                 "mem_get_info", "memory_allocated", "max_memory_allocated", "synchronize", "set_device"):
        setattr(api, name, lambda *args, **kwargs: refuse())

from trainer_ext.cli.main import main
assert main(["doctor"]) == 0
from support.tiny import *
from trainer_ext import GRPOConfig, GRPOTrainer, apply_safe_defaults, generate
assert apply_safe_defaults() == {}
model = load_model(saved(sys.argv[2]), lora(), weight_format="fp8")
assert len(generate(model, [[5, 6]], max_new_tokens=3, eos_token_id=[]).completion_ids[0]) == 3
before = adapter_weights(model)
config = GRPOConfig(sys.argv[2], max_steps=1, num_generations=2, max_completion_length=4, learning_rate=0.1)
GRPOTrainer(model, even_share, config, prompts(), processing_class=tokenizer()).train()
assert all(not torch.equal(before[name], after) for name, after in adapter_weights(model).items())
"""


@pytest.mark.parametrize("triton", ["triton", "no-triton"])
def test_a_machine_whose_gpu_queries_raise(triton, tmp_path):
    env = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "0"}
    env["PYTHONPATH"] = os.pathsep.join([str(ROOT), *sys.path])
    subprocess.run([sys.executable, "-c", WITHOUT_CUDA, triton, tmp_path], cwd=ROOT / "tests", env=env, check=True)


def test_rocm_is_recognized_and_gets_no_cuda_default(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    card = SimpleNamespace(name="AMD Instinct MI300X", total_memory=1, major=9, minor=4)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    found = detect.__wrapped__(torch.device("cuda", 0))
    assert (found.platform, found.capability, defaults.safe_defaults(found, "fp8")) == ("rocm", None, {})
