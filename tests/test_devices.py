"""The capability table, safe defaults and `doctor`, on devices that are described and not here."""

import json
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
from workload import qwen3_30b_config

from trainer_ext import apply_safe_defaults, load_model
from trainer_ext.cli.main import main
from trainer_ext.loading import base as loading
from trainer_ext.platforms import env as defaults
from trainer_ext.platforms.capabilities import FORMATS, capability, choose_backend, require_fp8_hardware
from trainer_ext.platforms.device import Device, detect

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


@pytest.fixture
def doctor(capsys):
    def run(*flags):
        assert main(["doctor", "--json", *map(str, flags)]) == 0
        return json.loads(capsys.readouterr().out)

    return run


@pytest.mark.parametrize("device", GPUS, ids=str)
def test_every_gpu_runs_every_format_and_a_refusal_names_what_fits(device, caplog):
    assert {choose_backend(device, format).backend for format in FORMATS} == {"triton"}
    assert not caplog.text
    if device.capability in (None, (8, 0), (8, 6)):
        assert "bytes are decoded" in choose_backend(device, "fp8").reason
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
def test_the_twin_runs_where_the_kernels_cannot(device):
    assert {choose_backend(device, format).backend for format in FORMATS} == {"torch"}


@pytest.mark.parametrize("device", [*GPUS, Device("cpu", "CPU")], ids=str)
def test_safe_defaults(device, monkeypatch):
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


def test_doctor_describes_another_machine(doctor):
    report = doctor("--platform", "cuda", "--device", "NVIDIA H200 NVL", "--capability", "9.0")
    assert (report["platform"], report["device"], report["capability"]) == ("cuda", "NVIDIA H200 NVL", "9.0")
    assert report["formats"]["fp8"]["backend"] == "triton" and report["env"] == NO_DEEPGEMM
    assert report["tables"]["experts"] == {"file": "E=128,N=768,device_name=NVIDIA_H200.json", "match": "family"}
    assert not NO_DEEPGEMM.keys() & os.environ.keys()
    report = doctor("--device", "NVIDIA GeForce RTX 5090", "--weight-format", "bf16")
    assert (report["capability"], report["env"], report["tables"]["experts"]["file"]) == ("12.0", {}, None)
    assert doctor("--platform", "rocm")["env"] == {}


def test_doctor_estimates_memory_from_a_config(tmp_path, doctor, capsys):
    config = qwen3_30b_config()
    config.dtype = torch.bfloat16
    config.save_pretrained(tmp_path)
    card = "--model", str(tmp_path), "--device", "NVIDIA L40S", "--memory", "45"
    bf16, fp8 = doctor(*card)["model"], doctor(*card, "--weight-format", "fp8", "--lora-rank", 8)["model"]
    assert bf16["weights_gib"] == pytest.approx(30.53e9 * 2 / 2**30, abs=0.02)
    assert fp8["weights_gib"] == pytest.approx(29.0, abs=0.1)
    assert fp8["kv_cache_gib"] == 64 * 768 * 48 * 2 * 4 * 128 * 2 / 2**30
    # With few rows, the peak is a joined micro-batch: each layer's input, and one layer's rows for its 8 experts.
    few = doctor(*card, "--completions", 16)["model"]
    assert few["kv_cache_gib"] + few["work_space_gib"] == pytest.approx(1 + 12288 * 4096 * (48 + 48) / 2**30, abs=0.02)
    assert (bf16["fits"], fp8["fits"]) == (False, True)
    assert main(["doctor", *card]) == 0 and "It does not fit" in capsys.readouterr().out
    divided, experts = doctor(*card, "--ranks", 4)["model"], 48 * 128 * 3 * 768 * 2048 * 2 / 2**30
    assert divided["weights_gib"] == pytest.approx(bf16["weights_gib"] - experts * 3 / 4, abs=0.02) and divided["fits"]
    assert main(["doctor", *card, "--ranks", "3"]) == 2 and "128 experts cannot be" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "cause"),
    [(["--capability", "nine"], "major and a minor"), (["--device", "Mystery"], "--capability"),
     (["--model", "/no/such"], "does not exist")],
)  # fmt: skip
def test_doctor_refuses_bad_input(flags, cause, capsys):
    assert main(["doctor", *flags]) == 2 and cause in capsys.readouterr().err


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
    subprocess.run([sys.executable, "-c", WITHOUT_CUDA, triton, tmp_path], cwd=ROOT / "tests", env=env, check=True)


def test_importing_and_help_load_no_torch():
    code = "import sys; sys.modules['torch'] = None; import trainer_ext.cli as c; c.main(['grpo', '--help'])"
    assert "--config" in subprocess.check_output([sys.executable, "-c", code], text=True)


def test_rocm_is_recognised_and_gets_no_cuda_default(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    card = SimpleNamespace(name="AMD Instinct MI300X", total_memory=1, major=9, minor=4)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    found = detect.__wrapped__(torch.device("cuda", 0))
    assert (found.platform, found.capability, defaults.safe_defaults(found, "fp8")) == ("rocm", None, {})
