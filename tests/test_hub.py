"""No secret reaches a file or a tracker, and a push takes only the model. The Hub's client is a mock."""

import copy
import pickle
from concurrent.futures import Future
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import trl
from huggingface_hub import HfApi
from huggingface_hub.utils import filter_repo_objects
from support.runs import EVERY_STEP, assert_same_weights, finished, grpo, one_layer, sft
from support.tiny import exchanges, lora, saved, settings
from transformers import TrainerCallback
from transformers.integrations import WandbCallback

from trainer_ext import SFTTrainer, load_model

TOKENIZER = {"tokenizer.json", "tokenizer_config.json", "chat_template.jinja"}
ADAPTER = {"README.md", "adapter_config.json", "adapter_model.safetensors", "base_model.json", *TOKENIZER}
STATE = {"optimizer.pt", "scheduler.pt", "rng_state.pth", "trainer_state.json", "resume_state.json"}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Uploads land in `hub.folder`, and their tokens in `hub.tokens`."""
    hub = SimpleNamespace(folder=tmp_path / "hub", tokens=set())

    def upload_folder(_, *, folder_path, path_in_repo="", allow_patterns=None, ignore_patterns=None, **options):
        hub.tokens.add(options["token"])
        for name in filter_repo_objects(
            sorted(files_in(folder_path)), allow_patterns=allow_patterns, ignore_patterns=ignore_patterns
        ):
            target = hub.folder / path_in_repo / name
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(Path(folder_path, name).read_bytes())
        done = Future()
        done.set_result(None)
        return done

    monkeypatch.setattr(HfApi, "upload_folder", upload_folder)
    monkeypatch.setattr(HfApi, "create_repo", lambda _, name, **__: SimpleNamespace(repo_id=f"someone/{name}"))
    return hub


def files_in(folder):
    return {path.relative_to(folder).as_posix() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("strategy", "folders"),
    [("end", []), ("every_save", []), ("checkpoint", ["last-checkpoint"]), ("all_checkpoints", ["checkpoint-1"])],
)
def test_a_push_takes_the_model_and_no_prompt_secret_or_other_file(tmp_path, hub, strategy, folders):
    run = tmp_path / "run"
    run.mkdir()
    (run / "notes.json").write_text("private")
    secrets = {
        "hub_token": "hf_hunter2",
        "model_init_kwargs": {"token": "hunter2"},
        "vllm_server_base_url": "http://me:hunter2@127.0.0.1:1",
    }
    options = {"push_to_hub": True, "hub_strategy": strategy, "log_completions": True, "num_iterations": 2}
    trainer = grpo(run, model=saved(tmp_path / "base", one_layer()), max_steps=1, **EVERY_STEP, **secrets, **options)
    trainer.train()
    in_checkpoints = {f"{folder}/{name}" for folder in folders for name in ADAPTER | STATE}
    assert files_in(hub.folder) == (set() if strategy == "end" else ADAPTER | in_checkpoints)
    trainer.push_to_hub(dataset_name="https://host/rows.csv?token=hunter2")
    assert files_in(hub.folder) == ADAPTER | in_checkpoints and hub.tokens == {"hf_hunter2"}
    assert {"training_args.bin", "run.json", "checkpoint-1/training_args.bin"} <= files_in(run)
    assert not [name for name in files_in(run) if b"hunter2" in (run / name).read_bytes()]
    assert all(getattr(trainer.args, name) == value for name, value in secrets.items())


def test_a_pushed_full_model_loads_and_its_checkpoint_resumes(tmp_path, hub):
    options = {"model": saved(tmp_path / "base", one_layer()), "adapter": None, "max_steps": 2}
    trainer = sft(tmp_path / "run", push_to_hub=True, hub_strategy="all_checkpoints", **EVERY_STEP, **options)
    unbroken = finished(trainer)
    assert_same_weights(dict(load_model(str(hub.folder)).named_parameters()), unbroken)
    assert_same_weights(finished(sft(tmp_path / "again", **options), str(hub.folder / "checkpoint-1")), unbroken)


def test_a_tracker_gets_no_secret_even_from_trls_own_config(tmp_path):
    seen = {}

    class Tracker(WandbCallback):
        """Takes what the trackers take: the arguments as a mapping, and a copy that they save with the model."""

        def __init__(self):
            pass

        def on_train_begin(self, args, *_, **__):
            seen["tracker"] = args.to_json_string().encode() + pickle.dumps(copy.deepcopy(args))

        on_log = on_train_end = on_train_begin

    class Mine(TrainerCallback):
        def on_train_begin(self, args, *_, **__):
            seen["mine"] = args

    config = trl.SFTConfig(
        **settings(tmp_path, max_steps=1), hub_token="hunter2", model_init_kwargs={"token": "hunter2"}
    )
    base = saved(tmp_path / "base", one_layer())
    trainer = SFTTrainer(base, config, train_dataset=exchanges(), peft_config=lora(), callbacks=[Mine()])
    trainer.add_callback(Tracker())
    trainer.train()
    trainer.save_model()
    assert b"max_steps" in seen["tracker"] and b"hunter2" not in seen["tracker"]
    assert seen["mine"] is trainer.args and trainer.args.hub_token == "hunter2"
    stored = torch.load(tmp_path / "training_args.bin", weights_only=False)
    assert (stored.hub_token, stored.model_init_kwargs, stored.max_steps) == (None, {}, 1)
