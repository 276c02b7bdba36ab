"""`trainer-ext eval`, against lm-evaluation-harness's own `hf` backend."""

import json
from functools import partial
from pathlib import Path

import pytest
import yaml
from tiny import DEVICE, pair, saved, stock_greedy, token_lists, tokenizer, words

from trainer_ext.cli import main
from trainer_ext.evaluation.gate import GATES, gate_files, read_gate

lm_eval = pytest.importorskip("lm_eval", reason="needs the eval extra")

TASKS = {
    "say": {"output_type": "generate_until", "doc_to_target": "answer", "metric_list": [{"metric": "exact_match"}],
            "generation_kwargs": {"until": ["w7"], "max_gen_toks": 6, "do_sample": False}},
    "pick": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": 0,
             "metric_list": [{"metric": "acc"}]},
    "guess": {"output_type": "loglikelihood", "doc_to_target": " {{answer}}",
              "metric_list": [{"metric": "perplexity"}, {"metric": "acc"}]},
    "read": {"output_type": "loglikelihood_rolling", "doc_to_target": "question",
             "metric_list": [{"metric": "bits_per_byte"}]},
}  # fmt: skip


@pytest.fixture(autouse=True)
def only_local_tasks(monkeypatch):
    """Indexing the harness's own 10,000 tasks takes seconds each time."""
    from trainer_ext.evaluation import tasks

    monkeypatch.setattr(tasks, "TaskManager", partial(tasks.TaskManager, include_defaults=False))


@pytest.fixture
def stock(tmp_path, monkeypatch):
    """Every second answer is what the adapted model says."""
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


def gate(scores, *flags, **keys):
    tasks = [{"name": task, "metrics": [{"name": metric, "value": value}]} for (task, metric), value in scores.items()]
    Path("gate.yaml").write_text(
        yaml.safe_dump({"model_name": "model", "include_path": "tasks", "tasks": tasks, **keys})
    )
    return main(["eval", *(flags or ("--config", "gate.yaml", "--adapter", "adapter"))])


@pytest.mark.parametrize("options", [{}, {"num_fewshot": 2, "apply_chat_template": True, "fewshot_as_multiturn": True}])
def test_scores_equal_those_of_the_hf_backend(stock, options):
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    names, manager = list(TASKS)[: 3 if options else 4], TaskManager(include_path="tasks", include_defaults=False)
    backend = HFLM(stock.merge_and_unload(), tokenizer=tokenizer(), device=str(DEVICE))
    results = lm_eval.simple_evaluate(backend, tasks=names, task_manager=manager, bootstrap_iters=0, **options)[
        "results"
    ]
    expected = {(t, m): float(v) for t in names for m, v in results[t].items() if "," in m and "stderr" not in m}
    assert options or 0.3 < expected["say", "exact_match,none"] < 0.7
    assert gate(expected, **options) == 0
    scores = json.loads(Path("eval_results.json").read_text())["gates"][0]["scores"]
    assert {(each["task"], each["metric"]): each["measured"] for each in scores} == pytest.approx(expected, rel=1e-3)


def test_a_miss_fails_the_gate(stock, capsys):
    assert gate({("say", "exact_match,none"): 0.3}) == 0
    assert gate({("say", "exact_match,none"): 0.9}) == 1
    assert "say exact_match,none: expected 0.9, measured" in capsys.readouterr().out
    assert gate({("read", "bits_per_byte,none"): 0.1}) == 1
    Path("list.txt").write_bytes(b"\xef\xbb\xbf# No adapter.\r\ngate.yaml\r\n\r\n")
    assert gate({("say", "exact_match,none"): 0.3}, "--config-list-file", "list.txt") == 1
    assert json.loads(Path("eval_results.json").read_text())["passed"] is False


@pytest.mark.parametrize(
    ("name", "keys", "cause"),
    [(("sey", "acc,none"), {}, "no task `sey`. Did you mean `say`?"), (("say", "acc,none"), {}, "no metric `acc,none`"),
     (("pick", "acc,none"), {"rtoll": 1}, "unknown key `rtoll`"), (("pick", "acc,none"), {"limit": -1}, "`limit`"),
     (("say", "exact_match,none"), {"gen_kwargs": "num_beams=4"}, "num_beams"),
     (("say", "exact_match,none"), {"gen_kwargs": "max_gen_toks=0"}, "max_gen_toks must be")],
)  # fmt: skip
def test_what_is_unknown_is_named_before_the_model_loads(stock, name, keys, cause, capsys):
    assert gate({name: 0.5}, model_name="./missing", **keys) == 2
    assert cause in capsys.readouterr().err


def test_the_shipped_gates_are_read():
    gates = {path.stem: read_gate(path) for path in GATES.glob("*.yaml")}
    assert all(metric.value > 0 for each in gates.values() for task in each.tasks for metric in task.metrics)
    assert [read_gate(path) for path in gate_files(None, "hopper")] == [gates["qwen3-235b-fp8"]]
