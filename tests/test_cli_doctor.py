"""`trainer-ext doctor`, on devices that are described and not here."""

import json
import logging
import os

import pytest
import torch
from models import REFERENCE, SHAPES, config_of
from peft import LoraConfig
from support.published import PUBLISHED, write_published
from support.tiny import FAMILIES, saved, tiny, tiny_config
from transformers import AutoConfig

from trainer_ext import load_model
from trainer_ext.cli.main import main
from trainer_ext.kernels.attention.kv_cache import BLOCK_SIZE
from trainer_ext.kernels.gemm.config import GemmConfig, LayerShape
from trainer_ext.kernels.gemm.tables import file_name, table_entry, write_table
from trainer_ext.layers.recurrent.op import recurrent_ops
from trainer_ext.layers.recurrent.slots import SlotLayout
from trainer_ext.memory.estimate import cache_bytes
from trainer_ext.rollout.paged_attention import KVCacheSpec

NO_DEEPGEMM = {"VLLM_USE_DEEP_GEMM": "0", "TRANSFORMERS_DISABLE_DEEPGEMM_LINEAR": "1"}


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch):
    monkeypatch.setattr(os, "environ", {k: v for k, v in os.environ.items() if "DEEP" not in k})


@pytest.fixture
def doctor(capsys):
    def run(*flags):
        assert main(["doctor", "--json", *map(str, flags)]) == 0
        return json.loads(capsys.readouterr().out)

    return run


def fp16_model(folder):
    """Save the config of a model that the Hopper kernel cannot run."""
    config = config_of(REFERENCE, layers=2)
    config.dtype = torch.float16
    config.save_pretrained(folder / "fp16")
    return folder / "fp16"


def test_doctor_describes_another_machine(tmp_path, doctor):
    report = doctor("--platform", "cuda", "--device", "NVIDIA H200 NVL", "--capability", "9.0")
    assert (report["platform"], report["device"], report["capability"]) == ("cuda", "NVIDIA H200 NVL", "9.0")
    assert report["formats"]["fp8"]["backend"] == "triton" and report["env"] == NO_DEEPGEMM
    experts = doctor("--model", fp16_model(tmp_path), "--device", "NVIDIA H200 NVL", "--weight-format", "nvfp4")[
        "tables"
    ]["experts"]
    assert (experts["file"], experts["match"]) == ("E=128,N=768,device_name=NVIDIA_H200,dtype=nvfp4.json", "family")
    assert not NO_DEEPGEMM.keys() & os.environ.keys()
    report = doctor("--device", "NVIDIA GeForce RTX 5090", "--weight-format", "bf16")
    assert (report["capability"], report["env"], report["tables"]["experts"]["file"]) == ("12.0", {}, None)
    assert doctor("--platform", "rocm")["env"] == {}


def test_doctor_says_which_kernel_runs_and_where_its_tile_comes_from(tmp_path, doctor, capsys):
    def experts(*flags):
        entry = doctor("--device", "NVIDIA H20", *flags)["tables"]["experts"]
        return entry, {(size["kernel"], size["source"]) for size in entry["gemms"].get("up", ())}

    tile = GemmConfig(16, 32, 64, 4, 2)
    path = tmp_path / "tables" / file_name(LayerShape(128, 768), "NVIDIA H20")
    write_table(path, {}, {"up": [table_entry(4, tile, 1, 2)]})
    entry, runs = experts()
    assert (entry["file"], entry["match"], entry["unused_file"]) == (None, "heuristic", path.name)
    assert runs == {("hopper", "heuristic")}
    entry, runs = experts("--model", fp16_model(tmp_path))
    assert (entry["file"], entry["match"], runs) == (path.name, "exact", {("grouped", "table")})
    assert entry["gemms"]["up"][0] == {"tokens": 1, "source": "table", **vars(tile)}
    assert experts("--capability", "7.5")[1] == set()
    assert main(["doctor", "--device", "NVIDIA H20"]) == 0
    text = capsys.readouterr().out
    assert "dense: split_k (heuristic) to 128 tokens, then hopper (heuristic)" in text
    assert "in a decode step: skinny (no table) to 128 tokens" in text


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (("--device", "NVIDIA H200"), {"experts": 2, "dense": 128}),
        (("--device", "NVIDIA L40S"), {"experts": 0, "dense": 128}),
        (("--device", "NVIDIA H200", "--lora-rank", "128"), {"experts": 0, "dense": 0}),
    ],
)
def test_doctor_says_what_decode_runs_on_the_skinny_gemm(flags, expected, doctor):
    tables = doctor(*flags)["tables"]
    assert {name.split()[0]: entry["skinny_tokens"] for name, entry in tables.items()} == expected


@pytest.mark.parametrize("model", SHAPES)
def test_doctor_says_which_models_can_be_batch_invariant(model, tmp_path, doctor):
    config_of(model, layers=6).save_pretrained(tmp_path)
    report = doctor("--model", tmp_path, "--device", "NVIDIA H200")["model"]["batch_invariant"]
    assert report["supported"] == (model != "qwen4-35b"), report["reason"]


@pytest.mark.parametrize(
    ("model", "settings", "kernel"),
    [
        (REFERENCE, {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}, "hopper"),
        (REFERENCE, {"quantization_config": {"quant_method": "modelopt", "quant_algo": "FP8"}}, "grouped"),
        (REFERENCE, {"dtype": torch.float16}, "grouped"),
        ("gpt-oss-20b", {}, "grouped"),
        ("gpt-oss-20b", {"quantization_config": {"quant_method": "mxfp4"}}, "hopper"),
    ],
    ids=["block-fp8", "per-tensor-fp8", "fp16", "column-major", "mxfp4-with-bias"],
)
def test_doctor_knows_what_keeps_a_model_off_the_hopper_kernel(model, settings, kernel, tmp_path, doctor):
    config = config_of(model, layers=2)
    config.update(settings)
    config.save_pretrained(tmp_path)
    tables = doctor("--model", tmp_path, "--device", "NVIDIA H20")["tables"]
    assert {size["kernel"] for size in tables["experts"]["gemms"]["down"]} == {kernel}
    dense_kernel = "hopper" if model == "gpt-oss-20b" else kernel  # Only its experts are column-major.
    assert tables[f"dense N=4096,K={config.hidden_size}"]["gemms"]["dense"][-1]["kernel"] == dense_kernel


def test_doctor_estimates_memory_from_a_config(tmp_path, doctor, capsys):
    config = config_of(REFERENCE)
    config.dtype = torch.bfloat16
    config.save_pretrained(tmp_path)
    card = "--model", str(tmp_path), "--device", "NVIDIA L40S", "--memory", "45"
    bf16 = doctor(*card)["model"]
    fp8 = doctor(*card, "--weight-format", "fp8", "--lora-rank", 8)["model"]
    assert bf16["weights_gib"] == pytest.approx(30.53e9 * 2 / 2**30, abs=0.02)
    assert fp8["weights_gib"] == pytest.approx(29.0, abs=0.1)
    assert fp8["kv_cache_gib"] == 64 * 768 * 48 * 2 * 4 * 128 * 2 / 2**30
    # With few rows, the peak is a full micro-batch: each layer's input, one layer's rows for its 8 experts,
    # and the logits.
    few = doctor(*card, "--weight-format", "nvfp4", "--completions", 16)["model"]
    assert few["kv_cache_gib"] + few["work_space_gib"] == pytest.approx(2 + 12288 * 4096 * (48 + 48) / 2**30, abs=0.02)
    assert (bf16["fits"], fp8["fits"]) == (False, True)
    assert main(["doctor", *card]) == 0 and "It does not fit" in capsys.readouterr().out
    sharded = doctor(*card, "--ranks", 4)["model"]
    experts = 48 * 128 * 3 * 768 * 2048 * 2 / 2**30
    assert sharded["weights_gib"] == pytest.approx(bf16["weights_gib"] - experts * 3 / 4, abs=0.02) and sharded["fits"]
    assert main(["doctor", *card, "--ranks", "3"]) == 2 and "128 experts cannot be" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("shape", "measured"),
    [
        ("qwen3.5-35b", 53.0),
        *(pytest.param(*each, marks=pytest.mark.slow) for each in [("gemma-4-26b", 40.2), ("glm-4.7-flash", 40.3)]),
    ],
)
def test_the_estimate_is_near_the_reference_steps_peak_on_an_h100(shape, measured, tmp_path, doctor):
    config = config_of(shape)
    config.dtype = torch.bfloat16
    config.save_pretrained(tmp_path)
    flags = "--weight-format", "fp8", "--prompt-tokens", 512, "--micro-batch", 16, "--memory", 79
    assert doctor("--model", tmp_path, *flags)["model"]["total_gib"] == pytest.approx(measured, rel=0.05)


def test_doctor_sizes_a_recipes_run_and_flags_override_it(tmp_path, doctor, capsys):
    tiny_config("qwen3_moe").save_pretrained(tmp_path)
    recipe = tmp_path / "recipe.yaml"
    sizes = "per_device_train_batch_size: 4\ngradient_accumulation_steps: 8\nnum_generations: 2\nmax_staleness: 2\n"
    recipe.write_text(f"model_name_or_path: {tmp_path}\nmax_completion_length: 1000000\n{sizes}")
    roomy = doctor("--config", recipe, "--memory", 1000)["model"]
    assert (roomy["completions"], roomy["running_completions"], roomy["tokens"]) == (96, 96, 1_000_512)
    assert roomy["micro_batch_tokens"] == 4_000_000 + 2 * 512
    smaller = "--config", str(recipe), "--memory", "12", "--micro-batch", "1", "--prompt-tokens", "100"
    tight = doctor(*smaller)["model"]
    assert tight["fits"] and tight["micro_batch_tokens"] == 1_000_100 and 1 < tight["running_completions"] < 96
    assert main(["doctor", *smaller]) == 0 and "the others wait" in capsys.readouterr().out
    recipe.write_text(f"model_name_or_path: {tmp_path}\nmax_completion_length: long\n")
    assert main(["doctor", *smaller]) == 2 and "line 2: `max_completion_length`" in capsys.readouterr().err
    recipe.write_text(f"model_name_or_path: {tmp_path}\nmax_completion_length: 8\ncpu_offload: weights\n")
    assert main(["doctor", *smaller]) == 2 and "line 3: `cpu_offload` must be a list" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--capability", "nine"], "major and a minor"),
        (["--device", "Mystery"], "--capability"),
        (["--model", "/no/such"], "does not exist"),
        (["--config", "qwen3-30b-sft"], "no `max_completion_length`"),
        (["--prompt-tokens", "768"], "counts the prompt too"),
    ],
)
def test_doctor_refuses_bad_input(flags, cause, capsys):
    assert main(["doctor", *flags]) == 2 and cause in capsys.readouterr().err


@pytest.mark.parametrize("name", [*FAMILIES, "Qwen3-30B-A3B-FP8", "Qwen3-VL-30B-A3B-Instruct", "Gemma-4-26B-A4B-NVFP4"])
def test_doctor_names_the_fast_paths_that_a_load_logs(name, tmp_path, capsys, caplog):
    if name in PUBLISHED:
        write_published(name, tmp_path)
    else:
        saved(tmp_path, tiny(name))
    with caplog.at_level(logging.INFO, "trainer_ext"):
        load_model(tmp_path, LoraConfig(r=2))
    (logged,) = (message for message in caplog.messages if message.startswith("Fast paths of "))
    assert main(["doctor", "--model", str(tmp_path)]) == 0
    assert f"Fast paths of {tmp_path}: {logged.partition(': ')[2]}" in capsys.readouterr().out.splitlines()


def test_the_json_gives_the_reason_of_each_fast_path_that_is_off(tmp_path, doctor):
    AutoConfig.for_model("deepseek_v32").save_pretrained(tmp_path)
    paths = doctor("--model", tmp_path)["model"]["fast_paths"]
    assert paths["fused MoE"] == {"enabled": True, "reason": None}
    reason = "its sparse attention runs only on transformers' own code"
    assert paths["packed update"] == {"enabled": False, "reason": reason}


@pytest.mark.parametrize("family", FAMILIES)
def test_doctor_counts_the_blocks_and_the_state_slot_that_the_engine_gives_a_sequence(family):
    model = load_model(tiny(family))
    with torch.no_grad():
        blocks = 3 * KVCacheSpec.of(model, None).block_bytes
    assert cache_bytes(model, 3 * BLOCK_SIZE) == blocks + SlotLayout(recurrent_ops(model)).nbytes


def test_an_ngram_table_counts_as_host_memory(tmp_path, doctor, capsys):
    reports = []
    for rows in (1000, 10_000_000):
        tiny_config("qwen4_moe_text", ngram_vocab_size_base=rows).save_pretrained(tmp_path)
        reports.append(doctor("--model", tmp_path)["model"])
    assert reports[0]["total_gib"] == reports[1]["total_gib"]
    # Four heads of 16 values, in bf16.
    assert reports[1]["host_memory_gib"] == pytest.approx(4 * 10_000_000 * 16 * 2 / 2**30, abs=0.01)
    assert main(["doctor", "--model", str(tmp_path)]) == 0
    assert "1.19 GiB of n-gram tables in host memory" in capsys.readouterr().out
