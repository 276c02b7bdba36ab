"""A small GRPO recipe, and a working folder with its model and data."""

import os
from pathlib import Path

import pytest

from support.tiny import exchanges, saved
from trainer_ext.recipe.recipe import Recipe
from trainer_ext.recipe.settings import read_flags, read_settings

RECIPE = """\
model_name_or_path: model
dataset_name: rows.jsonl
use_peft: true
reward_funcs: [support.tiny.even_share]
num_generations: 2
max_completion_length: 4
max_steps: 2
output_dir: out
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", dict(os.environ))
    saved("model")
    exchanges().to_json("rows.jsonl")
    return tmp_path


def parsed(text, *flags, method="grpo"):
    Path("recipe.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return Recipe.of(method, Path("recipe.yaml"), read_settings(Path("recipe.yaml")) | read_flags(list(flags)))
