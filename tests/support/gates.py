"""Small local lm-evaluation-harness tasks, with a model and an adapter to score on them."""

import json
from pathlib import Path

import pytest
import yaml

from support.tiny import pair, saved, stock_greedy, token_lists, words

TASKS = {
    "say": {
        "output_type": "generate_until",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "exact_match"}],
        "generation_kwargs": {"until": ["w7"], "max_gen_toks": 6, "do_sample": False},
    },
    "pick": {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}],
    },
    "guess": {
        "output_type": "loglikelihood",
        "doc_to_target": " {{answer}}",
        "metric_list": [{"metric": "perplexity"}, {"metric": "acc"}],
    },
    "read": {
        "output_type": "loglikelihood_rolling",
        "doc_to_target": "question",
        "metric_list": [{"metric": "bits_per_byte"}],
    },
}


@pytest.fixture
def stock(tmp_path, monkeypatch):
    """Write `model/`, `adapter/` and `tasks/` in a new working directory, and return the stock PEFT model.

    Every second answer is what the adapted model says.
    """
    monkeypatch.chdir(tmp_path)
    saved("model")
    ours, stock = pair()
    ours.save_pretrained("adapter")
    Path("tasks").mkdir()
    with open("tasks/rows.jsonl", "w") as file:
        for index, ids in enumerate(token_lists(*range(3, 15))):
            answer = words(stock_greedy(stock, ids, 6)).partition("w7")[0] if index % 2 else "w9"
            choices = [answer.strip() or "w7", "w10 w11 w12 w13 w14 w15", "w12"]
            print(json.dumps({"question": words(ids), "answer": answer or "w7", "choices": choices}), file=file)
    for name, task in TASKS.items():
        data = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(tmp_path / "tasks/rows.jsonl")}}}
        text = {"task": name, "test_split": "test", "doc_to_text": "question", **data, **task}
        Path(f"tasks/{name}.yaml").write_text(yaml.safe_dump(text))
    return stock.eval()
