"""Secrets leave settings and URLs, and everything else stays as it is."""

import copy

import pytest

from trainer_ext.redaction import redact, redact_text, redact_url


@pytest.mark.parametrize(
    ("url", "clean"),
    [
        ("http://me:hunter2@host:8000/v1", "http://host:8000/v1"),
        ("https://hunter2@host/repo.git", "https://host/repo.git"),
        ("http://me:hun/t#e@r?2@host:8000", "http://host:8000"),
        ("http://me:hunter2@[::1]:8000/", "http://[::1]:8000/"),
        ("me:hunter2@host", "host"),
        ("https://host/rows.csv?v=2&access_token=hunter2&X-Amz-Signature=hunter2", "https://host/rows.csv?v=2"),
        ("https://host/rows.csv?apiKey=hunter2", "https://host/rows.csv"),
    ],
)
def test_a_url_loses_its_login_and_its_secret_parameters(url, clean):
    assert redact_url(url) == clean
    assert redact({"address": [url]}) == {"address": [clean]}


def test_every_url_in_a_message_is_redacted():
    message = "No answer from http://a:hunter2@one:1 or from https://two/x?token=hunter2 in 3 s."
    assert redact_text(message) == "No answer from http://one:1 or from https://two/x in 3 s."


def test_secret_entries_are_left_out_at_any_depth():
    settings = {
        "hub_token": "hunter2",
        "model_init_kwargs": {"token": "hunter2", "revision": "v1", "proxies": {"https": "http://a:hunter2@proxy"}},
        "datasets": [{"path": "rows", "storage_options": {"key": "hunter2", "secret": "hunter2", "anon": False}}],
        "judge": {"headers": {"X-Login": "hunter2"}, "OPENAI_APIKEY": "hunter2", "PGPASSWORD": "hunter2"},
    }
    before = copy.deepcopy(settings)
    assert redact(settings) == {
        "model_init_kwargs": {"revision": "v1", "proxies": {"https": "http://proxy"}},
        "datasets": [{"path": "rows", "storage_options": {"anon": False}}],
        "judge": {},
    }
    assert settings == before


def test_settings_that_only_look_secret_are_kept():
    settings = {
        "eos_token": "<|im_end|>",
        "pad_token": "<pad>",
        "token": True,
        "average_tokens_across_devices": True,
        "include_num_input_tokens_seen": "all",
        "generation_kwargs": {"max_new_tokens": 4, "suppress_tokens": [3, 4], "eos_token_id": 1},
        "reward_funcs": ["rewards.py:exact"],
        "dataset_name": "hf://datasets/someone/rows@main/train.csv",
        "mirror": "http://host:8000/rows@v1?format=csv",
        "system_prompt": "Call https://host/find?key=colour and write to help: me@host.",
    }
    assert redact(settings) == settings
