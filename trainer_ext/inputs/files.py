"""Rows from a user's JSONL, JSON, CSV, TSV or Parquet file. Cells of a text table stay as they were typed."""

import csv
import io
import json
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from ..messages import InputError, logger

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
HEADER_WITHIN = 20

Rows = list[tuple[str, dict[str, Any]]]


def read_rows(path: Path, expected: Collection[str]) -> Rows:
    """Each row, after its place in the file. The header is the first line that has one of the `expected` columns."""
    kind = path.suffix.lower()
    if kind not in SUFFIXES:
        raise InputError(f"{path} is not a data file that can be read. Save it as one of {', '.join(SUFFIXES)}.")
    try:
        if kind == ".parquet":
            rows = _numbered(pyarrow.parquet.read_table(path).to_pylist())
        else:
            with path.open(encoding="utf-8-sig", newline="") as file:
                text = file.read()
            if "\0" in text:
                raise InputError(f"{path} holds NUL bytes, as UTF-16 and binary files do. Save it as UTF-8.")
            rows = _table(text, path, expected) if kind in (".csv", ".tsv") else _json(text, path)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path} is not UTF-8 text (line {line}). Save it as UTF-8.") from error
    except (OSError, pyarrow.ArrowException, RecursionError) as error:
        raise InputError(f"{path} cannot be read: {error}") from error
    for place, row in rows:
        if not isinstance(row, dict):
            raise InputError(f"{path}, {place} is not an object with named columns.")
    if not rows:
        raise InputError(f"The data set {path} is empty.")
    return rows


def _numbered(rows: list[Any]) -> Rows:
    return [(f"row {number}", row) for number, row in enumerate(rows, 1)]


def _json(text: str, path: Path) -> Rows:
    """One list, or objects one after another, whichever the file is called."""
    rows: list[tuple[str, Any]] = []
    decoder, at, line = json.JSONDecoder(), 0, 1
    while (start := json.decoder.WHITESPACE.match(text, at).end()) < len(text):  # type: ignore[attr-defined]
        try:
            row, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            place = f"row {len(rows) + 1} (line {error.lineno}, column {error.colno})"
            raise InputError(f"{path}, {place} is not valid JSON: {error.msg}.") from error
        line += text.count("\n", at, start)
        rows.append((f"row {len(rows) + 1} (line {line})", row))
        at, line = end, line + text.count("\n", start, end)
    return _numbered(rows[0][1]) if len(rows) == 1 and isinstance(rows[0][1], list) else rows


def _records(text: str, delimiter: str, path: Path, strict: bool = True) -> Iterator[tuple[int, list[str]]]:
    """The first line and the cells of each record that is not blank."""
    reader, line = (
        csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True, strict=strict),
        1,
    )
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {line}: {error}. A quote inside a cell is written twice, in quotes.") from error


def _header(text: str, path: Path, expected: Collection[str]) -> tuple[str, int]:
    """The delimiter, and the header's line. A spreadsheet may have put a title above it."""
    delimiters, names = "\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|", {name.lower() for name in expected}
    found = []
    for order, delimiter in enumerate(delimiters):
        for _, (line, cells) in zip(range(HEADER_WITHIN), _records(text, delimiter, path, False), strict=False):
            if hits := len(names & {cell.strip().lower() for cell in cells}):
                found.append((-hits, line, order))
    _, line, order = min(found, default=(0, 1, 0))
    return delimiters[order], line


def _table(text: str, path: Path, expected: Collection[str]) -> Rows:
    csv.field_size_limit(2**31 - 1)
    delimiter, header_line = _header(text, path, expected)
    if header_line > 1:
        logger.info("%s: the header is on line %d, and what is above it is skipped.", path, header_line)
    records = (record for record in _records(text, delimiter, path) if record[0] >= header_line)
    names = [name.strip() for name in next(records, (0, []))[1]]
    rows: Rows = []
    if twice := next((name for name in names if name and names.count(name) > 1), None):
        raise InputError(f"{path} has two columns named `{twice}`.")
    used = max((index + 1 for index, name in enumerate(names) if name), default=0)
    for line, cells in records:
        place = f"row {len(rows) + 1} (line {line})"
        if len(cells) < used or any(cell.strip() for cell in cells[used:]):
            advice = f" A cell that holds {delimiter!r} needs quotes." * (len(cells) > used)
            raise InputError(f"{path}, {place} has {len(cells)} cells, and the header has {used}.{advice}")
        if [cell.strip() for cell in cells[:used]] == names[:used]:
            logger.info("%s: line %d repeats the header, and is skipped.", path, line)
            continue
        rows.append((place, {name: cell for name, cell in zip(names, cells, strict=False) if name}))
    return rows
