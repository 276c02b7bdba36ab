"""Data files for the tests, a cache of their own for them, and the chat templates that TRL ships."""

import json
from importlib import resources

import datasets
import pytest

from support.tiny import chat_tokenizer


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("datasets")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", folder)
    monkeypatch.setattr(datasets.config, "DOWNLOADED_DATASETS_PATH", folder / "downloads")
    monkeypatch.setattr(datasets.config, "EXTRACTED_DATASETS_PATH", folder / "extracted")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    return folder


def jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def tokenizer_for(template):
    """One token a byte, with a published chat template."""
    tokenizer = chat_tokenizer()
    tokenizer.bos_token = "<pad>"
    tokenizer.chat_template = resources.files("trl").joinpath(f"chat_templates/{template}.jinja").read_text("utf-8")
    return tokenizer


def user(content, **more):
    return {"role": "user", "content": content, **more}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def calling(arguments, name="f", **more):
    return assistant("", tool_calls=[{"type": "function", "function": {"name": name, "arguments": arguments}}], **more)
