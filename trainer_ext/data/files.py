"""Stream the rows of a JSON, JSONL, CSV or TSV file. Values stay as they were typed."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from ..errors import InputError
from ..log import logger

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
TABLE_SUFFIXES = (".csv", ".tsv")
SUFFIXES = (*JSON_SUFFIXES, *TABLE_SUFFIXES, ".parquet")

# One row is held in memory at a time. A million tokens take under 10 MiB, even as JSON escapes.
MAX_ROW_CHARACTERS = 64 * 1024 * 1024
# Chat templates and `copy.deepcopy` recurse through a row. A tool's JSON schema has about ten levels.
MAX_ROW_DEPTH = 64
# Spreadsheets put a title and a few notes above the header.
MAX_HEADER_LINE = 20

_CHUNK_CHARACTERS = 1024 * 1024
_JSON_SPACE = re.compile(r"[ \t\n]*")

Rows = Iterator[tuple[str, dict[str, Any]]]


class WrittenFloat(float):
    """A JSON number whose `str` is its spelling in the file, so that a completion of 2.50 does not become 2.5."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __str__(self) -> str:
        return self.text


def read_rows(path: Path, name: str, suffix: str, expected: Collection[str]) -> Rows:
    """Yield each row after its place, which starts with `name`. A header has one of the `expected` columns."""
    try:
        if suffix in TABLE_SUFFIXES:
            with path.open(encoding="utf-8-sig", newline="") as file:
                yield from _table_rows(file, name, suffix, expected)
        else:
            with path.open(encoding="utf-8-sig") as file:
                yield from _json_rows(file, name)
    except UnicodeDecodeError as error:
        raise InputError(f"{name} is not UTF-8 text (line {_undecodable_line(path)}). Save it as UTF-8.") from error
    except OSError as error:
        raise InputError(f"{name} cannot be read: {error.strerror}.") from error


def check_depth(value: Any, place: str) -> None:
    """Refuse lists and objects that are nested past the limit."""
    level = [value]
    for _ in range(MAX_ROW_DEPTH + 1):
        containers = [item for item in level if isinstance(item, list | dict)]
        if not containers:
            return
        level = [
            item
            for container in containers
            for item in (container.values() if isinstance(container, dict) else container)
        ]
    raise _too_deep(place)


def _too_deep(place: str) -> InputError:
    return InputError(f"{place} cannot be read: it is nested deeper than the limit of {MAX_ROW_DEPTH} levels.")


def _too_long(place: str) -> InputError:
    return InputError(f"{place} is longer than the limit of {MAX_ROW_CHARACTERS} characters, or leaves a quote open.")


def _checked_text(text: str, name: str) -> str:
    if "\0" in text:
        raise InputError(f"{name} holds NUL bytes, as UTF-16 and binary files do. Save it as UTF-8.")
    return text


def _undecodable_line(path: Path) -> int:
    line = 1
    with path.open(encoding="utf-8", errors="surrogateescape") as file:
        for chunk in iter(lambda: file.read(_CHUNK_CHARACTERS), ""):
            bad = re.search("[\udc80-\udcff]", chunk)
            line += chunk.count("\n", 0, bad.start() if bad else None)
            if bad:
                break
    return line


class _JsonStream:
    """Hands `json` one value of a file at a time. pyarrow's reader would change numbers and add nulls."""

    def __init__(self, file: TextIO, name: str) -> None:
        self.file = file
        self.name = name
        self.decoder = json.JSONDecoder(parse_float=WrittenFloat)
        self.buffer = ""
        self.position = 0
        self.line = 1

    def peek(self) -> str:
        """Skip white space, and return the next character, or "" at the end of the file."""
        while True:
            space = _JSON_SPACE.match(self.buffer, self.position)
            self._advance(space.end() if space else self.position)
            if self.position < len(self.buffer) or not self._read_more(self.name):
                return self.buffer[self.position : self.position + 1]

    def take(self, character: str) -> bool:
        """Consume `character` if it comes next."""
        found = self.peek() == character
        if found:
            self.position += 1
        return found

    def read_row(self, number: int) -> tuple[str, dict[str, Any]]:
        first = self.peek()
        place = f"{self.name}, row {number} (line {self.line})"
        if first != "{":
            raise InputError(f"{place} is not an object with named columns. It starts with {first!r}.")
        while True:
            try:
                row, end = self.decoder.raw_decode(self.buffer, self.position)
                break
            except json.JSONDecodeError as error:
                # Where the buffer ends inside a row, the error is in an open string or in the last few characters.
                at_end = error.msg.startswith("Unterminated") or error.pos > len(self.buffer) - len(r"\ud83d\ude00")
                if not (at_end and self._read_more(place)):
                    line = self.line + self.buffer.count("\n", self.position, error.pos)
                    near = self.buffer[max(self.position, error.pos - 20) : error.pos + 20]
                    raise InputError(f"{place} is not valid JSON: {error.msg} (line {line}, near {near!r}).") from error
            except RecursionError as error:
                raise _too_deep(place) from error
            except ValueError as error:
                raise InputError(f"{place} holds a number with too many digits.") from error
        self._advance(end)
        check_depth(row, place)
        return place, row

    def _advance(self, position: int) -> None:
        self.line += self.buffer.count("\n", self.position, position)
        self.position = position

    def _read_more(self, place: str) -> bool:
        """Double what is left in the buffer, so that a long row is parsed a few times only."""
        left = len(self.buffer) - self.position
        if left >= MAX_ROW_CHARACTERS:
            raise _too_long(place)
        more = self.file.read(min(max(left, _CHUNK_CHARACTERS), MAX_ROW_CHARACTERS - left))
        if more:
            self.buffer = self.buffer[self.position :] + _checked_text(more, self.name)
            self.position = 0
        return bool(more)


def _json_rows(file: TextIO, name: str) -> Rows:
    """Yield the objects of one list, or objects that follow one another, whatever the file is called."""
    stream = _JsonStream(file, name)
    in_list = stream.take("[")
    number = 0
    while stream.peek() != ("]" if in_list else ""):
        if in_list and number and not stream.take(","):
            raise InputError(f"{name}, line {stream.line} is not valid JSON: , or ] must follow row {number}.")
        number += 1
        yield stream.read_row(number)
    if stream.take("]") and stream.peek():
        raise InputError(f"{name}, line {stream.line} is not valid JSON: text follows the list of rows.")


def _find_header(head: str, suffix: str, expected: Collection[str]) -> tuple[str, int]:
    """Return the delimiter and the line that give the most of the `expected` columns."""
    delimiters = "\t,;|" if suffix == ".tsv" else ",;\t|"
    names = {name.lower() for name in expected}
    candidates = []
    for number, line in enumerate(islice(io.StringIO(head, newline=""), MAX_HEADER_LINE), 1):
        for order, delimiter in enumerate(delimiters):
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            hits = len(names & {cell.strip().lower() for cell in cells})
            if hits:
                candidates.append((-hits, number, order))
    _, number, order = min(candidates, default=(0, 1, 0))
    return delimiters[order], number


def _records(file: TextIO, name: str, delimiter: str, first_line: int) -> Iterator[tuple[int, list[str]]]:
    """Yield the first line and the cells of each record that is not blank, from the header on."""
    for _ in range(first_line - 1):
        file.readline()
    start = file.tell()
    # Only where the header was typed as `prompt, answer` is a space after a delimiter no part of the cell.
    padded = re.search(rf"{re.escape(delimiter)} +\S", file.readline(_CHUNK_CHARACTERS)) is not None
    file.seek(start)
    line = first_line
    record_lines: list[str] = []
    room = MAX_ROW_CHARACTERS

    def lines() -> Iterator[str]:
        nonlocal room
        while text := file.readline(room + 1):
            room -= len(text)
            if room < 0:
                raise _too_long(f"{name}, line {line}")
            record_lines.append(_checked_text(text, name))
            yield text

    try:
        for cells in csv.reader(lines(), delimiter=delimiter, skipinitialspace=padded, strict=True):
            if delimiter == "\t" and _are_merged_rows(record_lines, len(cells)):
                raise csv.Error(f"a quote runs on to line {line + len(record_lines) - 1}, across whole rows")
            if any(cell.strip() for cell in cells):
                yield line, cells
            line += len(record_lines)
            record_lines.clear()
            room = MAX_ROW_CHARACTERS
    except csv.Error as error:
        raise InputError(f"{name}, line {line}: {error}. A quote inside a cell is written twice, in quotes.") from error


def _are_merged_rows(lines: list[str], num_cells: int) -> bool:
    """Return whether each line of a quoted record is a whole row, as in a TSV whose writer quotes nothing."""
    return len(lines) > 1 and num_cells > 1 and all(line.lstrip().count("\t") == num_cells - 1 for line in lines)


def _table_rows(file: TextIO, name: str, suffix: str, expected: Collection[str]) -> Rows:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    delimiter, header_line = _find_header(_checked_text(file.read(_CHUNK_CHARACTERS), name), suffix, expected)
    if header_line > 1:
        logger.info("%s: the header is on line %d, and what is above it is skipped.", name, header_line)
    file.seek(0)
    records = _records(file, name, delimiter, header_line)
    _, header = next(records, (0, []))
    columns = [cell.strip() for cell in header]
    while columns and not columns[-1]:
        columns.pop()
    for column, count in Counter(filter(None, columns)).items():
        if count > 1:
            raise InputError(f"{name} has two columns named `{column}`.")
    number = 0
    for line, cells in records:
        if [cell.strip() for cell in cells[: len(columns)]] == columns:
            logger.info("%s: line %d repeats the header, and is skipped.", name, line)
            continue
        number += 1
        place = f"{name}, row {number} (line {line})"
        if len(cells) < len(columns) or any(cell.strip() for cell in cells[len(columns) :]):
            advice = f" A cell that holds {delimiter!r} needs quotes." if len(cells) > len(columns) else ""
            raise InputError(f"{place} has {len(cells)} cells, and the header has {len(columns)}.{advice}")
        yield place, {column: cell for column, cell in zip(columns, cells, strict=False) if column}
