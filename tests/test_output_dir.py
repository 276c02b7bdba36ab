"""No run overwrites an earlier result, or moves a file that no run wrote."""

import errno
import tempfile

import pytest
from support.runs import EVERY_STEP, checkpoints, fail, grpo, one_layer, sft
from support.tiny import saved

from trainer_ext.errors import InputError

USERS_FILES = ["rows.jsonl", "config.json", "modeling_mine.py", "other-run/adapter_model.safetensors"]


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def train_and_save(trainer, folder=None):
    trainer.train()
    trainer.save_model(folder and str(folder))
    trainer.save_state()


def test_a_new_run_sets_the_earlier_one_aside_whole_and_says_where(tmp_path, caplog):
    options = {"max_steps": 2, "log_completions": True, "num_completions_to_print": 0}
    train_and_save(grpo(tmp_path, **options, **EVERY_STEP))
    first = contents(tmp_path)
    (tmp_path / "other-run").mkdir()
    for name in USERS_FILES:
        (tmp_path / name).write_text("mine")
    with pytest.raises(KeyError):
        grpo(tmp_path, fail("on_step_begin", 1, KeyError()), seed=7, **options).train()
    assert contents(tmp_path / "previous-run-1") == first and str(tmp_path / "previous-run-1") in caplog.text
    assert checkpoints(tmp_path) == ["checkpoint-1"]
    assert all((tmp_path / name).read_text() == "mine" for name in USERS_FILES)


@pytest.mark.parametrize("target", ["run", "final"])
def test_a_full_model_is_not_saved_beside_a_stale_adapter(tmp_path, target):
    folder = tmp_path / target
    train_and_save(sft(tmp_path / "run", max_steps=1), folder)
    adapter = (folder / "adapter_model.safetensors").read_bytes()
    full = sft(tmp_path / "run", max_steps=1, adapter=None)
    train_and_save(full, folder)
    full.save_model(str(folder))
    assert not list(folder.glob("adapter_*")) and (folder / "model.safetensors").exists()
    assert [path.read_bytes() for path in folder.glob("previous-run-*/*.safetensors")] == [adapter]


def test_a_resume_from_an_earlier_checkpoint_keeps_the_later_ones_out_of_its_way(tmp_path):
    train_and_save(sft(tmp_path, **EVERY_STEP))
    last = contents(tmp_path / "checkpoint-3")
    with pytest.raises(KeyError):
        sft(tmp_path, fail("on_step_begin", 2, KeyError()), max_steps=9).train(str(tmp_path / "checkpoint-1"))
    assert checkpoints(tmp_path) == ["checkpoint-1", "checkpoint-2"]
    assert contents(tmp_path / "previous-run-1/checkpoint-3") == last


def test_a_base_model_in_the_output_dir_stays_where_its_adapter_expects_it(tmp_path):
    saved(tmp_path, one_layer())
    weights = (tmp_path / "model.safetensors").read_bytes()
    train_and_save(sft(tmp_path, model=str(tmp_path), max_steps=1))
    assert (tmp_path / "model.safetensors").read_bytes() == weights and not list(tmp_path.glob("previous-run-*"))
    base = saved(tmp_path / "full/checkpoint-5", one_layer())
    with pytest.raises(InputError, match="is a checkpoint in `output_dir`"):
        sft(tmp_path / "full", model=base).train()


def test_an_output_dir_that_cannot_be_written_is_refused_before_the_model_is_read(tmp_path, monkeypatch):
    def read_only(**_):
        raise OSError(errno.EROFS, "Read-only file system")

    (tmp_path / "file").touch()
    with pytest.raises(InputError, match=r"`output_dir` cannot be made or written.*Not a directory"):
        sft(tmp_path / "file/run", model="not/read")
    # Permissions do not stop root.
    with monkeypatch.context() as patch, pytest.raises(InputError, match="Read-only file system"):
        patch.setattr(tempfile, "TemporaryFile", read_only)
        grpo(tmp_path, model="not/read")
