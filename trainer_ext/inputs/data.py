"""The data sets that a recipe names: a file, a folder, a Hub name, or TRL's mixture."""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import datasets
import pyarrow
import trl
from datasets import Dataset

from ..messages import InputError
from .columns import CONVERSATIONS, Columns
from .files import SUFFIXES, read_rows
from .recipe import Recipe
from .rewards import final_number
from .settings import beside


def load_datasets(recipe: Recipe, method: str) -> tuple[Any, Any]:
    """For training, and for evaluation if the recipe evaluates."""
    script, columns, evaluation = recipe.script, _columns(recipe, method), None
    if bool(script.dataset_name) == bool(recipe.mixture.datasets):
        raise InputError("Set one of `dataset_name` and `datasets`.")
    mixture = cache(lambda: trl.get_dataset(recipe.mixture))

    def load(name: str | None, split: str) -> Any:
        if name is None:
            return from_library(lambda: mixture()[split], f"mixture's {split} split", columns)
        return load_split(
            name, split, columns, recipe.path, name=script.dataset_config, streaming=script.dataset_streaming
        )

    train = load(script.dataset_name, script.dataset_train_split)
    if recipe.args.eval_strategy != "no":
        path = script.dataset_name and beside(script.dataset_name, recipe.path)
        if path and path.is_file() and not script.eval_dataset_name:
            raise InputError("`eval_strategy` is set and `dataset_name` is one file. Set `eval_dataset_name` too.")
        evaluation = load(script.eval_dataset_name or script.dataset_name, script.dataset_test_split)
    if "final_number_reward" in (getattr(script, "reward_funcs", None) or ()):
        for what, dataset in (("training", train), ("evaluation", evaluation)):
            for number, answer in enumerate(dataset["answer"] if isinstance(dataset, Dataset) else (), 1):
                if final_number(answer) is None:
                    raise InputError(f"Row {number} of the {what} data has no number in its answer, {answer!r:.80}.")
    return train, evaluation


def _columns(recipe: Recipe, method: str) -> Columns:
    script, sources = recipe.script, {"prompt": recipe.script.prompt_column}
    if method == "sft":
        sources["completion"] = script.answer_column
        forms = [
            {"prompt", "completion"},
            {"messages"},
            {recipe.args.dataset_text_field},
            {"conversations"},
            {"input_ids"},
        ]
        forms = forms[:1] if any(sources.values()) else forms
    else:
        rewards, forms = script.reward_funcs or (), [{"prompt"}]
        sources["answer"] = script.answer_column or ("answer" if "final_number_reward" in rewards else None)
        if {"accuracy_reward", "reasoning_accuracy_reward"} & set(rewards):
            sources["solution"] = script.answer_column or "solution"
    as_chat = script.prompt_as_chat or bool(script.system_prompt)
    return Columns({target: name for target, name in sources.items() if name}, forms, as_chat, script.system_prompt)


def load_split(name: str, split: str, columns: Columns, recipe: Path | None, /, **hub_options: Any) -> Any:
    """A file is one split, whatever `split` is."""
    path = beside(name, recipe)
    if path and path.is_file():
        return from_file(path, columns)
    if path is None and (name.lower().endswith(SUFFIXES) or name.startswith(("/", ".", "~"))):
        raise InputError(f"The data file {name} does not exist.")
    if path and (files := [file for suffix in SUFFIXES if (file := path / f"{split}{suffix}").is_file()]):
        return from_file(files[0], columns)
    return from_library(lambda: datasets.load_dataset(str(path or name), split=split, **hub_options), name, columns)


def from_library(load: Callable[[], Any], name: str, columns: Columns) -> Any:
    try:
        dataset = load()
    except (OSError, ValueError, KeyError, datasets.exceptions.DatasetsError) as error:
        raise InputError(f"The data set {name} cannot be loaded: {error.__cause__ or error}") from error
    columns = columns.resolved(dataset.column_names or list(next(iter(dataset), ())), f"The data set {name}")
    if not (columns.as_chat or any(target != source for target, source in columns.sources.items())):
        return dataset
    return dataset.map(lambda row, index: columns.convert(row, f"{name}, row {index + 1}"), with_indices=True)


def from_file(path: Path, columns: Columns) -> Dataset:
    rows = read_rows(path, columns.expected)
    columns = columns.resolved(list({name: None for _, row in rows for name in row}), str(path))
    places, converted = [place for place, _ in rows], [columns.convert(row, f"{path}, {place}") for place, row in rows]
    table, free_form = {}, []
    for name in {name: None for row in converted for name in row}:
        table[name] = _of_one_kind([row.get(name) for row in converted], name, places, path)
        if not _arrow_keeps(table[name]):
            free_form.append(name)
    try:
        features = Dataset.from_dict({name: table[name] for name in table if name not in free_form}).features
        features |= {
            name: datasets.List(datasets.Json()) if name in CONVERSATIONS else datasets.Json() for name in free_form
        }
        return Dataset.from_dict(table, datasets.Features({name: features[name] for name in table}))
    except (pyarrow.ArrowException, UnicodeError, OverflowError) as error:
        raise InputError(f"{path} holds a value that a data set cannot: {error}") from error


def _of_one_kind(values: list[Any], name: str, places: list[str], path: Path) -> list[Any]:
    """Numbers among text become text, as do whole numbers too large for 64 bits."""
    kinds = {type(value) for value in values if value is not None}
    if name in CONVERSATIONS and kinds == {str, list}:
        other = next(place for place, value in zip(places, values, strict=True) if type(value) is not type(values[0]))
        raise InputError(f"{path}, {other}: `{name}` mixes plain text and chat messages. Set `prompt_as_chat: true`.")
    huge = any(type(value) is int and abs(value) >= 2**63 for value in values)
    if (str in kinds or huge) and kinds <= {str, int, float, bool}:
        return [value if value is None else str(value) for value in values]
    return values


def _arrow_keeps(values: list[Any]) -> bool:
    """Arrow gives objects the union of their keys, and a chat template would print the added ones."""
    if all(value is None or isinstance(value, str) for value in values):
        return True
    try:
        return pyarrow.array(values).to_pylist() == values or not any(isinstance(v, list | dict) for v in values)
    except (pyarrow.ArrowException, OverflowError):
        return False
