"""Users' data files, as they really save them."""

import csv
import json

import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trainer_ext.inputs.columns import Columns
from trainer_ext.inputs.data import from_file
from trainer_ext.messages import InputError, printable

GRPO = Columns({"answer": "answer"}, [{"prompt"}])
ROWS = [{"prompt": 'Say "é", twice', "answer": "007"}, {"prompt": "NA", "answer": "1,000"}]
CSV = 'prompt,answer\n"Say ""é"", twice",007\nNA,"1,000"\n'
LINES = "".join(json.dumps(row) + "\n" for row in ROWS)


def read(folder, name, content, columns=GRPO):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return list(from_file(folder / name, columns))


@pytest.mark.parametrize(
    ("name", "content"),
    [("a.csv", CSV), ("a.CSV", "\ufeff" + CSV.replace("\n", "\r\n")), ("a.csv", "My data,\n\n" + CSV + ",\n\n"),
     ("a.csv", 'prompt;answer\n"Say ""é"", twice";007\nNA;1,000'), ("a.csv", CSV.replace("\n", ",\n")),
     ("a.csv", CSV.replace("NA", "prompt,answer\nNA")), ("a.tsv", 'prompt\tanswer\nSay "é", twice\t007\nNA\t1,000\n'),
     ("a.jsonl", LINES), ("a.jsonl", "\ufeff" + LINES.replace("\n", "\r\n\r\n")), ("a.json", LINES),
     ("a.json", json.dumps(ROWS, indent=2, ensure_ascii=False))],
)  # fmt: skip
def test_every_form_gives_the_same_rows_as_typed(tmp_path, name, content):
    assert read(tmp_path, name, content) == ROWS


def test_parquet(tmp_path):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), tmp_path / "a.parquet")
    assert list(from_file(tmp_path / "a.parquet", GRPO)) == ROWS


TEXT = st.text(st.characters(codec="utf-8", exclude_characters="\0["), min_size=1).filter(lambda t: t == t.strip())


@settings(derandomize=True, max_examples=30, deadline=None, database=None)
@given(
    st.lists(st.fixed_dictionaries({"prompt": TEXT, "answer": TEXT}), min_size=1, max_size=4), st.sampled_from(",;\t")
)
def test_any_text_survives_a_table(tmp_path_factory, rows, delimiter):
    with (path := tmp_path_factory.mktemp("table") / "a.csv").open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, ["prompt", "answer"], delimiter=delimiter)
        writer.writeheader()
        writer.writerows(rows)
    assert list(from_file(path, GRPO)) == rows


def test_chat_rows_gain_no_keys_and_mixed_answers_become_text(tmp_path):
    chat = [{"role": "user", "content": "a", "name": "Ann"}, {"role": "assistant", "content": "b"}]
    rows = [{"prompt": chat, "answer": 5}, {"prompt": json.dumps(chat[1:]), "answer": "x"}]
    assert read(tmp_path, "a.json", json.dumps(rows)) == [
        {"prompt": chat, "answer": "5"},
        {"prompt": chat[1:], "answer": "x"},
    ]


def test_named_columns_become_a_chat(tmp_path):
    columns = Columns({"prompt": "q", "completion": "a"}, [{"prompt", "completion"}], True, "Be brief.")
    (row,) = read(tmp_path, "a.csv", " Q ,A\nWhy?,42\n", columns)
    assert [(m["role"], m["content"]) for m in row["prompt"] + row["completion"]] == [
        ("system", "Be brief."), ("user", "Why?"), ("assistant", "42"),
    ]  # fmt: skip


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [("a.csv", CSV + "a,1,000\n", r"row 3 \(line 4\) has 3 cells"),
     ("a.csv", CSV + "a,\n", "row 3 .* nothing in `answer`"),
     ("a.csv", CSV + '"a,1\n', "line 4"), ("a.csv", CSV.encode("cp1252"), r"not UTF-8 text \(line 2\)"),
     ("a.csv", CSV.encode("utf-16"), "UTF-8"), ("a.csv", "prompt,answer\n", "is empty"),
     ("a.csv", "prompt,answer,answer\na,1,2", "two columns named `answer`"),
     ("a.jsonl", LINES + '{"prompt": "a"', "row 3"),
     ("a.jsonl", LINES + "[]", "row 3 .* not an object"), ("a.jsonl", LINES + '{"prompt": [1], "answer": 1}', "row 3"),
     ("a.jsonl", LINES + '{"prompt": [{"role": "user", "content": "a"}], "answer": 1}', "row 3 .* mixes plain text"),
     ("a.json", "[" * 10**5, "cannot be read"), ("a.parquet", "PAR1", "cannot be read"), ("a.xlsx", "", "Save it as")],
    ids=lambda value: str(value)[-24:],
)  # fmt: skip
def test_a_bad_file_is_refused_with_its_cause_and_row(tmp_path, name, content, cause):
    with pytest.raises(InputError, match=cause):
        read(tmp_path, name, content)


def test_control_characters_are_spelt_out():
    assert printable([{"content": "\x1b[2J\x9b\rok\n"}]) == [{"content": "\\x1b[2J\\x9b\\x0dok\n"}]
