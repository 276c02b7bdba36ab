"""`trainer-ext eval`"""

import gc
import importlib.util
from argparse import Namespace
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..evaluation.gate import Gate, gate_files, read_gate
from ..evaluation.report import Report
from ..log import printable


def run(options: Namespace) -> int:
    """Run the gates, and return 1 if a score misses its gate."""
    paths = gate_files(options.config, options.config_list_file)
    gates = [read_gate(path) for path in paths]
    if not importlib.util.find_spec("lm_eval"):
        raise InputError("eval needs lm-evaluation-harness: pip install 'trainer-ext[eval]'.")
    report = Report(Path(options.output))
    from ..evaluation.measure import measure
    from ..evaluation.tasks import load_tasks
    from ..parallel.expert_parallel import launch_wide_expert_group

    with launch_wide_expert_group() as expert_group:
        all_tasks = [load_tasks(gate) for gate in gates]
        for path, gate, tasks in zip(paths, gates, all_tasks, strict=True):
            results = measure(gate, tasks, options.adapter, options.trust_remote_code, expert_group)
            # The next gate's model needs this one's memory.
            gc.collect()
            if expert_group.rank > 0:
                continue
            scores = _scores(gate, tasks.higher_is_better, results)
            _print_scores(path, gate, scores)
            origin = {"config": str(path), "model": gate.model_name, "adapter": options.adapter}
            report.add({**origin, "scores": scores, "results": results})
    return 0 if report.passed else 1


def _scores(gate: Gate, higher_is_better: dict[tuple[str, str], bool], results: dict[str, Any]) -> list[dict[str, Any]]:
    scores = []
    for task in gate.tasks:
        for metric in task.metrics:
            measured = float(results[task.name].get(metric.name, "nan"))
            score = {"task": task.name, "metric": metric.name, "expected": metric.value, "measured": measured}
            passed = gate.passes(metric.value, measured, higher_is_better[task.name, metric.name])
            scores.append({**score, "passed": passed})
    return scores


def _print_scores(path: Path, gate: Gate, scores: list[dict[str, Any]]) -> None:
    print(printable(f"{gate.model_name} ({path.name}, rtol {gate.rtol})"))
    for score in scores:
        line = "  {task} {metric}: expected {expected:.4g}, measured {measured:.4g}".format(**score)
        print(printable(line), "pass" if score["passed"] else "MISS")
