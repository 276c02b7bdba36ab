"""A gate's tasks, loaded from lm-evaluation-harness and checked before any model is."""

import difflib
from contextlib import chdir
from dataclasses import dataclass
from typing import Any

from datasets.exceptions import DatasetsError
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.tasks import TaskManager
from lm_eval.utils import simple_parse_args_string

from ..messages import InputError
from ..rollout.generation import read_sampling
from .gate import Gate


@dataclass(frozen=True)
class Tasks:
    """`higher_is_better` is by task and metric, as the gate names them."""

    manager: Any
    loaded: list[Any]
    higher_is_better: dict[tuple[str, str], bool]


def load_tasks(gate: Gate) -> Tasks:
    manager, loaded, directions = TaskManager(include_path=gate.include_path), [], {}
    known = [*manager.all_subtasks, *manager.all_groups]
    for task in gate.tasks:
        if task.name not in known:
            close = "".join(f" Did you mean `{name}`?" for name in difflib.get_close_matches(task.name, known, 1))
            raise InputError(f"There is no task `{task.name}`.{close} Local tasks are found through `include_path`.")
    extra = simple_parse_args_string(gate.gen_kwargs) if isinstance(gate.gen_kwargs, str) else gate.gen_kwargs or {}
    for task in gate.tasks:
        found = _load(manager, task.name, gate.include_path)
        loaded.append(found["groups"][task.name] if task.name in found["groups"] else found["tasks"][task.name])
        metrics = {
            f"{metric},{ensemble.name}": higher is not False
            for each in found["tasks"].values()
            for metric, higher in each.higher_is_better().items()
            for ensemble in each._filters
        }
        if task.name in found["groups"]:
            summed = {each.metric for each in loaded[-1].aggregate_metric_list or ()}
            metrics = {name: higher for name, higher in metrics.items() if name.partition(",")[0] in summed}
        for metric in task.metrics:
            if metric.name not in metrics:
                raise InputError(f"The task {task.name} has no metric `{metric.name}`. It has: {'; '.join(metrics)}.")
            directions[task.name, metric.name] = metrics[metric.name]
        for each in found["tasks"].values():
            if each.get_config("output_type") == "generate_until":
                options = normalize_gen_kwargs({**each.get_config("generation_kwargs"), **extra})
                if options["max_gen_toks"] < 1:
                    raise InputError(f"max_gen_toks must be 1 or more, not {options['max_gen_toks']}.")
                if options["max_gen_toks"] >= gate.max_model_len:
                    raise InputError(
                        f"max_model_len leaves no room for a prompt and {options['max_gen_toks']} new tokens."
                    )
                read_sampling({key: value for key, value in options.items() if key not in ("until", "max_gen_toks")}, 0)
    return Tasks(manager, list({id(each): each for each in loaded}.values()), directions)


def _load(manager: Any, name: str, folder: str | None) -> Any:
    """A local task's files are looked for from the working folder, and then from `include_path`."""
    for place in (".", folder or "."):
        try:
            with chdir(place):
                return manager.load(name)
        except FileNotFoundError as error:
            problem: Exception = error
        except (OSError, ValueError, DatasetsError) as error:
            problem = error
            break
    raise InputError(f"The task {name} cannot be loaded: {problem.__cause__ or problem}") from problem
