"""Keep rows in memory-mapped Arrow files, and give nested values back exactly as they went in."""

import hashlib
import json
import pickle
import tempfile
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import cache
from itertools import chain
from pathlib import Path
from typing import IO, Any, TypeVar

import datasets
import pyarrow
import pyarrow.parquet
from datasets import Dataset, Features, IterableDataset, Json, LargeList, List
from datasets.table import MemoryMappedTable, table_cast
from filelock import FileLock
from trl.trainer.utils import global_then_local_main_first

from ..errors import InputError
from .files import Rows, WrittenFloat

AnyDataset = TypeVar("AnyDataset", Dataset, IterableDataset)
RowFunction = Callable[[dict[str, Any], int], dict[str, Any]]

# Every row takes room for every column, so rows that each bring a new one would cost quadratic time and disk.
MAX_COLUMNS = 1000

_BATCH_BYTES = 4 * 1024 * 1024
_BATCH_ROWS = 1000
# This many rows are held as Python objects at once. The usual 1,000 would take gigabytes at 128,000 tokens each.
_MAP_BATCH_ROWS = 100
_ARROW_TYPES: dict[object, pyarrow.DataType] = {
    str: pyarrow.string(),
    int: pyarrow.int64(),
    float: pyarrow.float64(),
    bool: pyarrow.bool_(),
    list[int]: pyarrow.list_(pyarrow.int64()),
    list[str]: pyarrow.list_(pyarrow.string()),
}


class ExactJson(Json):
    """`datasets.Json`, decoded by `json`. The base class reads 0.3 as 0.30000000000000004."""

    def decode_example(self, example_data: str | None, token_per_repo_id: object = None) -> Any:
        return None if example_data is None else json.loads(example_data)


def with_exact_json(dataset: AnyDataset) -> AnyDataset:
    """Return an unformatted view of a dataset, whose JSON columns are decoded exactly."""

    def exact(feature: Any) -> Any:
        if isinstance(feature, dict):
            return {name: exact(inner) for name, inner in feature.items()}
        if isinstance(feature, List | LargeList):
            return replace(feature, feature=exact(feature.feature))
        return ExactJson() if isinstance(feature, Json) and feature.decode else feature

    dataset = dataset.with_format(None)
    if dataset.features is not None:
        dataset.info.features = Features(exact(dataset.features))
    return dataset


def without_added_nulls(value: Any, feature: Any) -> Any:
    """Remove the nulls that Arrow adds when it gives the objects of a column the union of their keys."""
    if isinstance(feature, dict) and isinstance(value, dict):
        return {name: without_added_nulls(item, feature[name]) for name, item in value.items() if item is not None}
    if isinstance(feature, List | LargeList) and isinstance(value, list):
        return [without_added_nulls(item, feature.feature) for item in value]
    return value


def holds_media(feature: Any) -> bool:
    """Return whether a feature has images or the like, which JSON cannot hold."""
    if isinstance(feature, dict):
        return any(map(holds_media, feature.values()))
    if isinstance(feature, List | LargeList):
        return holds_media(feature.feature)
    return hasattr(feature, "decode_example") and not isinstance(feature, Json)


def to_json(value: Any, place: str) -> str | None:
    """Encode a value for a JSON column. `datasets` would round its numbers to ten places."""
    try:
        text = None if value is None else json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError) as error:
        raise InputError(f"{place} holds a value that JSON cannot: {error}.") from error
    return text and _checked_unicode(text, place)


@cache
def code_version(folder: Path = Path(__file__).parent) -> str:
    """Hash the source in `folder`, so that rows that another version has cached are not taken."""
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(folder.glob("*.py")))).hexdigest()


def with_columns(
    dataset: AnyDataset,
    function: RowFunction,
    read: Collection[str | None],
    written: Features,
    description: str,
    num_proc: int | None = None,
) -> AnyDataset:
    """Add or replace the columns `written` by `function(row, index)`. Only those in `read` are decoded for it.

    One process computes them, and they are cached if `dataset` is on disk. A stream computes them as it is read.
    """
    dataset = with_exact_json(dataset)
    if isinstance(dataset, IterableDataset):
        return dataset.map(function, with_indices=True)
    inputs = Features({name: feature for name, feature in dataset.features.items() if name in read})
    with global_then_local_main_first():
        # In Arrow's format, the other columns pass through without being decoded and encoded again.
        mapped = dataset.with_format("arrow").map(
            _map_table,
            fn_kwargs={"function": function, "read": inputs, "written": written, "version": code_version()},
            with_indices=True,
            batched=True,
            batch_size=_MAP_BATCH_ROWS,
            features=Features({**dataset.features, **written}),
            num_proc=num_proc,
            desc=description,
        )
    return with_exact_json(mapped)


def _map_table(
    table: pyarrow.Table, indices: list[int], function: RowFunction, read: Features, written: Features, version: str
) -> pyarrow.Table:
    """Apply `function` to each row of a batch.

    `version` only enters the fingerprint, which takes a function by its name and not by its code.
    """
    columns: dict[str, list[Any]] = {name: [] for name in written}
    for index, row in zip(indices, table.select(list(read)).to_pylist(), strict=True):
        new = function(read.decode_example(row), index)
        for name, feature in written.items():
            value = to_json(new[name], f"Row {index + 1}: `{name}`") if isinstance(feature, Json) else new[name]
            columns[name].append(value)
    arrays = {name: pyarrow.array(columns[name], written.arrow_schema.field(name).type) for name in written}
    return pyarrow.table({name: table[name] for name in table.column_names} | arrays)


def cached_dataset(key: str, write: Callable[[Path], None], name: str) -> Dataset:
    """Return the dataset that is cached under `key`. If there is none, one process has `write` make its file."""
    folder = Path(datasets.config.HF_DATASETS_CACHE, "trainer_ext", key)
    path = folder / "rows.arrow"
    partial = path.with_suffix(".partial")
    if not path.exists():
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with FileLock(folder / "lock"):
                try:
                    if not path.exists():
                        write(partial)
                        partial.replace(path)
                finally:
                    partial.unlink(missing_ok=True)
        except OSError as error:
            raise InputError(f"{name} cannot be cached: {error}. HF_DATASETS_CACHE names another folder.") from error
    return with_exact_json(Dataset(MemoryMappedTable.from_file(str(path)), fingerprint=key))


def write_parquet(source: Path, path: Path) -> None:
    """Copy a Parquet file to an Arrow file. `datasets` would hold a row group, which can be the whole file."""
    tables = _parquet_tables(source)
    first = next(tables, None)
    if first is None:
        raise InputError(f"The dataset {source} is empty.")
    with pyarrow.ipc.new_stream(str(path), first.schema) as writer:
        for table in chain([first], tables):
            writer.write_table(table)


def _parquet_tables(source: Path) -> Iterator[pyarrow.Table]:
    try:
        with pyarrow.parquet.ParquetFile(source, buffer_size=_BATCH_BYTES, pre_buffer=False) as file:
            schema = Features.from_arrow_schema(file.schema_arrow).arrow_schema
            description = f"Reading {source.name!r}"
            with datasets.utils.tqdm(total=file.metadata.num_rows, desc=description, unit=" rows") as progress:
                for batch in file.iter_batches(_MAP_BATCH_ROWS, use_threads=False):
                    yield table_cast(pyarrow.Table.from_batches([batch]), schema)
                    progress.update(len(batch))
    except (OSError, ValueError, pyarrow.ArrowException) as error:
        raise InputError(f"{source} cannot be read: {error}") from error


def write_rows(rows: Rows, name: str, path: Path) -> None:
    """Write an Arrow file. A column's type depends on its last row too, so the rows wait in a temporary file."""
    with tempfile.TemporaryFile(dir=path.parent) as spool:
        kinds: dict[str, set[object]] = defaultdict(set)
        num_rows = 0
        for place, row in datasets.utils.tqdm(rows, desc=f"Reading {Path(name).name!r}", unit=" rows"):
            for column, value in row.items():
                kinds[column].add(_kind(value))
            if len(kinds) > MAX_COLUMNS:
                raise InputError(f"{place} takes the data past the limit of {MAX_COLUMNS} columns.")
            pickle.dump((place, row), spool)
            num_rows += 1
        if not num_rows:
            raise InputError(f"The dataset {name} is empty.")
        schema = pyarrow.schema({_checked_unicode(column, name): _column_type(kinds[column]) for column in kinds})
        spool.seek(0)
        with pyarrow.ipc.new_stream(str(path), schema) as writer:
            for batch in _batches(spool, num_rows, schema):
                writer.write_batch(batch)


def _kind(value: Any) -> object:
    """Return what decides the Arrow type of a value's column, or None for a value that fits every column."""
    if isinstance(value, list):
        inner = set(map(type, value))
        if inner == {int} and max(map(abs, value)) < 2**63:
            return list[int]
        return list[str] if inner == {str} else list if value else ()
    if type(value) is int and abs(value) >= 2**63:
        return str
    return None if value is None else float if isinstance(value, WrittenFloat) else type(value)


def _column_type(kinds: set[object]) -> pyarrow.DataType:
    """Numbers among text become text. What no plain Arrow type holds exactly, such as 2 beside 2.5, is JSON."""
    kinds = kinds - {None}
    if kinds - {()} in ({list[int]}, {list[str]}):
        kinds.discard(())
    if len(kinds) == 1:
        return _ARROW_TYPES.get(kinds.pop(), pyarrow.json_())
    if not kinds or (str in kinds and kinds <= {str, int, float, bool}):
        return pyarrow.string()
    return pyarrow.json_()


def _batches(spool: IO[bytes], num_rows: int, schema: pyarrow.Schema) -> Iterator[pyarrow.RecordBatch]:
    encoders = {field.name: _ENCODERS.get(field.type) for field in schema}
    columns: dict[str, list[Any]] = {name: [] for name in encoders}
    start = 0
    for number in datasets.utils.tqdm(range(1, num_rows + 1), desc="Caching", unit=" rows"):
        place, row = pickle.load(spool)
        for name, encode in encoders.items():
            value = row.get(name)
            columns[name].append(value if value is None or encode is None else encode(value, place))
        if number == num_rows or number % _BATCH_ROWS == 0 or spool.tell() - start > _BATCH_BYTES:
            yield pyarrow.RecordBatch.from_pydict(columns, schema)
            columns = {name: [] for name in encoders}
            start = spool.tell()


def _checked_unicode(value: object, place: str) -> str:
    text = str(value)
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"{place} holds half of a character, {text[error.start]!r}.") from error
    return text


_ENCODERS: dict[pyarrow.DataType, Callable[[Any, str], Any]] = {
    pyarrow.json_(): to_json,
    pyarrow.string(): _checked_unicode,
    _ARROW_TYPES[list[str]]: lambda items, place: [_checked_unicode(item, place) for item in items],
}
