"""`trainer-ext eval`"""

import gc
import importlib.util
import json
from argparse import Namespace
from pathlib import Path
from typing import Any

from ..evaluation.gate import Gate, gate_files, read_gate
from ..messages import InputError, printable


def run(options: Namespace) -> int:
    """1 if a score misses its gate."""
    paths, output = gate_files(options.config, options.config_list_file), Path(options.output)
    gates = [read_gate(path) for path in paths]
    if not importlib.util.find_spec("lm_eval"):
        raise InputError("eval needs lm-evaluation-harness: pip install 'trainer-ext[eval]'.")
    if output.is_dir() or not output.parent.is_dir() or output.resolve() in [path.resolve() for path in paths]:
        raise InputError(f"--output must be a file of its own in a folder that exists, and {output} is not.")
    from ..evaluation.tasks import load_tasks
    from ..layers.peers import whole_launch

    with whole_launch() as peers:
        return _run_gates(options, paths, gates, [load_tasks(gate) for gate in gates], peers)


def _run_gates(options: Namespace, paths: list[Path], gates: list[Gate], loaded: list[Any], peers: Any) -> int:
    output, reports, passed = Path(options.output), [], True
    for path, gate, tasks in zip(paths, gates, loaded, strict=True):
        measured = _measure(gate, tasks, options.adapter, peers)
        gc.collect()
        if peers.rank:
            continue
        results = measured["results"]
        scores = list(_compare(gate, tasks, results))
        reports.append(
            {
                "config": str(path),
                "model": gate.model_name,
                "adapter": options.adapter,
                "scores": scores,
                "results": results,
            }
        )
        passed = all(score["passed"] for report in reports for score in report["scores"])
        output.write_text(json.dumps({"passed": passed, "gates": reports}, indent=1, default=str), encoding="utf-8")
        print(printable(f"{gate.model_name} ({path.name}, rtol {gate.rtol})"))
        for score in scores:
            line = "  {task} {metric}: expected {expected:.4g}, measured {measured:.4g}".format(**score)
            print(printable(line), "pass" if score["passed"] else "MISS")
    return 0 if passed else 1


def _measure(gate: Gate, tasks: Any, adapter: str | None, peers: Any) -> Any:
    from lm_eval import simple_evaluate
    from transformers import AutoTokenizer

    from ..evaluation.harness import EngineLM
    from ..loading.model import load_requested
    from ..loading.request import resolve_request
    from ..loading.source import read_source

    read_source(gate.model_name)
    trained = adapter if adapter and Path(adapter, "tokenizer_config.json").exists() else None
    tokenizer = AutoTokenizer.from_pretrained(trained or gate.model_name)
    if gate.apply_chat_template and not tokenizer.chat_template:
        raise InputError(f"`apply_chat_template` is set, and {gate.model_name} has no chat template.")
    model = load_requested(resolve_request(gate.model_name, adapter, gate.weight_format, None, {}), peers=peers)
    return simple_evaluate(
        EngineLM(model, tokenizer, gate.max_model_len, gate.kv_cache_dtype), tasks=tasks.loaded,
        task_manager=tasks.manager, num_fewshot=gate.num_fewshot, limit=gate.limit, gen_kwargs=gate.gen_kwargs,
        apply_chat_template=gate.apply_chat_template, fewshot_as_multiturn=gate.fewshot_as_multiturn,
        log_samples=False, bootstrap_iters=1000,
    )  # fmt: skip


def _compare(gate: Gate, tasks: Any, results: dict[str, Any]) -> Any:
    for task in gate.tasks:
        for metric in task.metrics:
            measured = float(results[task.name].get(metric.name, "nan"))
            passed = gate.passes(metric.value, measured, tasks.higher_is_better[task.name, metric.name])
            yield {
                "task": task.name,
                "metric": metric.name,
                "expected": metric.value,
                "measured": measured,
                "passed": passed,
            }
