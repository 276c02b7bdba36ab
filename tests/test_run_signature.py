"""A resume that could not reach the unbroken run's weights is refused with the reason, and changes nothing."""

import shutil
from functools import partial

import pytest
import torch
from datasets import Dataset
from support.runs import EVERY_STEP, assert_same_weights, finished, grpo, one_layer, sft
from support.tiny import exchanges, lora, prompts, saved

from trainer_ext.errors import InputError


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    return folder, finished(sft(folder, **EVERY_STEP))


def fine_tuned_base():
    model = one_layer()
    with torch.no_grad():
        model.model.layers[0].self_attn.k_proj.weight.mul_(1.1)
    return model


def with_row_changed(rows, index):
    changed = rows.to_list()
    changed[index]["prompt"] += " w9"
    return Dataset.from_list(changed)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda: {"model": fine_tuned_base()}, "k_proj.weight differs"),
        (lambda: {"model": one_layer(norm_topk_prob=False)}, "norm_topk_prob was True and is now False"),
        (lambda: {"weight_format": "fp8"}, "weight_format was bf16"),
        (lambda: {"adapter": partial(lora, lora_alpha=512)}, "lora_alpha was 3 and is now 512"),
        (lambda: {"adapter": partial(lora, lora_dropout=0.1)}, "lora_dropout was"),
        (lambda: {"adapter": partial(lora, target_modules=["q_proj"])}, "`target_modules`"),
        (lambda: {"adapter": None}, "it holds an adapter"),
        (lambda: {"learning_rate": 0.5, "ignore_data_skip": True}, "learning_rate was 0.01 and is now 0.5"),
        (lambda: {"seed": 1}, "seed was 42 and is now 1"),
        (lambda: {"gradient_accumulation_steps": 2}, r"batch size .* was 4 and is now 8"),
        (lambda: {"rows": exchanges(16)}, "training rows was 12 and is now 16"),
        (lambda: {"rows": with_row_changed(exchanges(), 7)}, "other rows"),
        (lambda: {"max_steps": 2}, "this run ends at step 2"),
    ],
)
def test_another_run_is_refused(run, change, reason):
    folder = run[0]
    before = {path: path.stat().st_mtime_ns for path in folder.rglob("*")}
    with pytest.raises(InputError, match=f"checkpoint-3 cannot be resumed: .*{reason}"):
        sft(folder, **change()).train(resume_from_checkpoint=True)
    assert {path: path.stat().st_mtime_ns for path in folder.rglob("*")} == before


def test_a_moved_base_and_other_logging_and_memory_settings_resume(tmp_path):
    unbroken = finished(sft(tmp_path / "run", model=saved(tmp_path / "base", one_layer()), **EVERY_STEP))
    (tmp_path / "base").rename(tmp_path / "moved")
    options = {"logging_steps": 2, "activation_checkpointing": True, "pad_to_multiple_of": 1, "run_name": "other"}
    resumed = sft(tmp_path / "new", model=str(tmp_path / "moved"), save_strategy="steps", save_steps=3, **options)
    assert_same_weights(finished(resumed, resume=str(tmp_path / "run/checkpoint-1")), unbroken)
    assert [path.name for path in (tmp_path / "new").glob("checkpoint-*")] == ["checkpoint-3"]


def test_a_row_that_was_not_reached_can_be_repaired(tmp_path):
    seen = []

    def reward(prompts, completion_ids, **_):
        seen.append(prompts[0])
        return [float(ids[0]) for ids in completion_ids]

    grpo(tmp_path, reward=reward, **EVERY_STEP).train()
    first, _, last = (list(prompts()["prompt"]).index(prompt) for prompt in seen)
    checkpoint = str(tmp_path / "checkpoint-2")
    with pytest.raises(InputError, match="other rows"):
        grpo(tmp_path, reward=reward, rows=with_row_changed(prompts(), first)).train(checkpoint)
    repaired = {"reward": reward, "rows": with_row_changed(prompts(), last)}
    assert_same_weights(finished(grpo(tmp_path, **repaired), checkpoint), finished(grpo(tmp_path / "new", **repaired)))


def test_ignore_data_skip_goes_on_with_other_data_and_settings(tmp_path):
    grpo(tmp_path, max_steps=1, **EVERY_STEP).train()
    with pytest.raises(InputError, match=r"max_completion_length was 4 and is now 6.*ignore_data_skip"):
        grpo(tmp_path, max_completion_length=6).train(True)
    trainer = grpo(tmp_path, rows=prompts(8), max_completion_length=6, ignore_data_skip=True)
    assert trainer.train(True).global_step == 3


def test_a_checkpoint_with_no_signature_resumes_and_its_adapter_is_still_checked(tmp_path, run):
    checkpoint = shutil.copytree(run[0] / "checkpoint-1", tmp_path / "checkpoint-1")
    for name in ("resume_state.json", "base_model.json"):
        (checkpoint / name).unlink()
    with pytest.raises(InputError, match="lora_alpha was 3 and is now 6"):
        sft(tmp_path, adapter=partial(lora, lora_alpha=6)).train(True)
    with pytest.raises(InputError, match="it trained other weights"):
        sft(tmp_path, adapter=partial(lora, target_parameters=None)).train(True)
    assert_same_weights(finished(sft(tmp_path), resume=True), run[1])
