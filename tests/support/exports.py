"""A Hub cache, and the `export` command with the `vllm serve` arguments that it prints."""

import contextlib
import io
import shlex
from argparse import ArgumentParser
from pathlib import Path

import huggingface_hub
import torch
import transformers

from support.tiny import DEVICE, token_lists
from trainer_ext.cli.main import main

REPOSITORY = "someone/moe"
COMMITS = {"v1": "1" * 40, "main": "2" * 40}


def offline_hub(folder, monkeypatch):
    """Make `folder` the Hub's cache, with no network. Returns a function that gives a revision's empty folder."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(folder))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")

    def snapshot(revision, repository=REPOSITORY):
        root = Path(folder, f"models--{repository.replace('/', '--')}")
        (root / "refs").mkdir(parents=True, exist_ok=True)
        (root / "refs" / revision).write_text(COMMITS[revision])
        return root / "snapshots" / COMMITS[revision]

    return snapshot


def run_export(adapter, to, output, *flags):
    """Returns the exit status, and what was printed."""
    printed = io.StringIO()
    with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed):
        status = main(["export", "--adapter", str(adapter), "--to", to, f"--output={output}", *map(str, flags)])
    return status, printed.getvalue()


def serve_arguments(printed):
    """Read the printed command as a shell and vLLM would."""
    parser = ArgumentParser(allow_abbrev=False)
    parser.add_argument("model")
    for name in ("host", "revision", "hf-overrides", "dtype", "tokenizer", "generation-config", "lora-modules"):
        parser.add_argument(f"--{name}")
    parser.add_argument("--max-lora-rank", type=int)
    for name in ("enable-lora", "enable-lora-embedding-modules", "no-enable-lora-embedding-modules"):
        parser.add_argument(f"--{name}", action="store_true")
    arguments = parser.parse_args(shlex.split(printed.partition("To serve it: vllm serve ")[2]))
    assert arguments.host == "127.0.0.1", "the server would load any path for anyone on the network"
    return arguments


def stock_model(folder):
    """Stock transformers' model of a folder, which must have every weight."""
    config = transformers.PreTrainedConfig.get_config_dict(str(folder))[0]
    architecture = getattr(transformers, config["architectures"][0])
    del config["model_type"]  # Kimi K2's is known only to its own code.
    config = architecture.config_class.from_dict(config)
    model, loading = architecture.from_pretrained(
        folder, config=config, experts_implementation="eager", use_kernels=False, output_loading_info=True
    )
    assert not loading["missing_keys"]
    return model.to(DEVICE)


@torch.no_grad()
def logits(model, ids=None):
    ids = torch.tensor(ids or token_lists(12, 12), device=DEVICE)
    return model.eval()(input_ids=ids, use_cache=False).logits.float()


def distance(model, reference, ids=None):
    """The relative error of a model's logits."""
    wanted = logits(reference, ids)
    return ((logits(model, ids) - wanted).norm() / wanted.norm()).item()
