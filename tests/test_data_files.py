"""Users' data files, as they really save them."""

import csv
import json
import os
import random
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pandas
import pyarrow.parquet
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support.data_files import assistant, calling, jsonl, own_cache, user, write  # noqa: F401
from support.rows import CSV, GRPO, LINES, ROWS

from trainer_ext.data import arrow, convert, files
from trainer_ext.data.columns import Columns, sft_forms
from trainer_ext.errors import InputError
from trainer_ext.recipe.datasets import from_files

SFT = Columns({}, sft_forms("text"), text_field="text")
CHAT = [user("Hi"), assistant("It's me")]
quick = settings(
    derandomize=True,
    max_examples=25,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)


def read(folder, name, content, columns=GRPO):
    return list(from_files([write(folder / name, content)], columns))


def short(value):
    return ascii(value)[-24:]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", CSV),
        ("a.CSV", "\ufeff" + CSV.replace("\n", "\r\n")),
        ("a.csv", '"My" data,\n\n' + CSV + ",\n\n"),
        ("a.csv", 'prompt;answer\n"Say ""é"", twice";007\nNA;1,000'),
        ("a.csv", 'prompt, answer\n"Say ""é"", twice", 007\nNA, "1,000"'),
        ("a.csv", CSV.replace("\n", ",\n")),
        ("a.csv", CSV.replace("NA", "prompt,answer\nNA")),
        ("a.tsv", 'prompt\tanswer\nSay "é", twice\t007\nNA\t1,000\n'),
        ("a.jsonl", LINES),
        ("a.jsonl", "\ufeff" + LINES.replace("\n", "\r\n\r\n")),
        ("a.json", LINES),
        ("a.json", json.dumps(ROWS, indent=2, ensure_ascii=False)),
    ],
    ids=short,
)
def test_every_form_gives_the_same_rows_as_typed(tmp_path, name, content):
    assert read(tmp_path, name, content) == ROWS


def test_leading_spaces_and_the_spelling_of_numbers_are_kept(tmp_path):
    rows = read(tmp_path, "a.csv", "prompt,completion\nIn France:, Paris\ndef f(x):,    return x\n", SFT)
    assert [row["completion"] for row in rows] == [" Paris", "    return x"]
    rows = read(tmp_path, "a.jsonl", '{"prompt": "a", "completion": 2.50}\n{"prompt": "b", "completion": 1e3}', SFT)
    assert [row["completion"] for row in rows] == ["2.50", "1e3"]


TEXT = st.text(st.characters(codec="utf-8", exclude_characters="\0["), min_size=1).filter(str.strip)
VALUE = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**70), 2**70) | st.floats(allow_nan=False) | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=6,
)


@quick
@given(
    st.lists(st.fixed_dictionaries({"prompt": TEXT, "answer": TEXT}), min_size=1, max_size=4), st.sampled_from(",;\t")
)
def test_any_text_survives_a_table(tmp_path, rows, delimiter):
    with (tmp_path / "a.csv").open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, ["prompt", "answer"], delimiter=delimiter)
        writer.writeheader()
        writer.writerows(rows)
    assert list(from_files([tmp_path / "a.csv"], GRPO)) == rows


@quick
@given(st.lists(VALUE, min_size=1, max_size=3), st.booleans(), st.integers(1, 9))
def test_any_json_survives_wherever_the_buffer_ends(tmp_path, monkeypatch, values, as_list, chunk):
    monkeypatch.setattr(files, "_CHUNK_CHARACTERS", chunk)
    rows = [{"prompt": "p", "answer": [value]} for value in values]
    content = json.dumps(rows, indent=1) if as_list else jsonl(rows)
    assert json.dumps(read(tmp_path, "a.json", content)) == json.dumps(rows)


@pytest.mark.parametrize(
    "arguments",
    [
        [{"city": "Rome"}, {"days": 3, "unit": None}],
        [{"amount": 2}, {"amount": 2.5}],
        [{"tolerance": 1e-12, "share": 0.3}, {"latitude": 48.85837012345679, "on": "2024-01-05"}],
    ],
)
def test_tool_arguments_in_json_stay_as_written(tmp_path, arguments):
    rows = [{"messages": [user("go"), calling(each)]} for each in arguments]
    assert json.dumps(read(tmp_path, "a.jsonl", jsonl(rows), SFT)) == json.dumps(rows)


def test_the_nulls_that_parquet_adds_are_removed(tmp_path):
    tools = [[{"name": "f", "parameters": {name: {"type": "string"}}}] for name in ("city", "days")]
    rows = [
        {"messages": [user("go"), calling({"city": "Rome"})], "tools": tools[0], "id": "007"},
        {"messages": [user("go"), calling({"days": 3})], "tools": tools[1], "id": "008"},
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a[1].parquet")
    assert list(from_files([tmp_path / "a[1].parquet"], SFT)) == rows


def test_numbers_among_text_become_text_and_a_late_column_is_kept(tmp_path):
    rows = [{"prompt": "a", "answer": 5}] * 1500 + [{"prompt": "b", "answer": "x", "tags": ["t"]}]
    found = read(tmp_path, "a.jsonl", jsonl(rows))
    assert (found[0], found[-1]) == ({"prompt": "a", "answer": "5", "tags": None}, rows[-1])


def test_named_columns_become_a_chat(tmp_path):
    columns = Columns({"prompt": "q", "completion": "a"}, [{"prompt", "completion"}], True, "Be brief.")
    (row,) = read(tmp_path, "a.csv", " Q ,A\nWhy?,42\n", columns)
    assert row["prompt"] + row["completion"] == [
        {"role": "system", "content": "Be brief."},
        user("Why?"),
        assistant("42"),
    ]


def test_messages_that_pandas_wrote_are_messages(tmp_path):
    table = pandas.DataFrame({"prompt": [CHAT[:1]], "completion": [CHAT[1:]]})
    assert read(tmp_path, "a.csv", table.to_csv(), SFT) == [{"prompt": CHAT[:1], "completion": CHAT[1:]}]
    # After a trip through Parquet the cells are NumPy arrays, which are written without commas.
    through_parquet = pyarrow.table({"prompt": [CHAT], "completion": ["a"]}).to_pandas()
    with pytest.raises(InputError, match=r"row 1 .* looks like chat messages"):
        read(tmp_path, "a.csv", through_parquet.to_csv(), SFT)


def test_json_that_is_no_chat_stays_text(tmp_path):
    row = {"prompt": "List the users.", "completion": '[{"role": "user", "name": "Ann"}]'}
    assert read(tmp_path, "a.jsonl", jsonl([row]), SFT) == [row]


def test_grpo_prompts_get_chat_roles_and_the_input_of_an_instruction(tmp_path):
    rows = [{"conversations": [{"from": "human", "value": "Hi"}]}]
    (row,) = read(tmp_path, "a.jsonl", jsonl(rows), Columns({"prompt": "conversations"}, [{"prompt"}]))
    assert row["prompt"] == [user("Hi")]
    content = "instruction,input\nAdd.,1 and 2\nCount.,\n"
    rows = read(tmp_path, "a.csv", content, Columns({"prompt": "instruction"}, [{"prompt"}]))
    assert [row["prompt"] for row in rows] == ["Add.\n\n1 and 2", "Count."]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", CSV + "a,1,000\n", r"row 3 \(line 4\) has 3 cells"),
        ("a.csv", CSV + "a,\n", "row 3 .* nothing in `answer`"),
        ("a.csv", CSV + '"a,1\n', "line 4"),
        ("a.tsv", 'prompt\tanswer\n"A stray quote\t1\nb\t2\nIt is 5"\t3\n', "line 2: a quote runs on to line 4"),
        ("a.csv", CSV.encode("cp1252"), r"not UTF-8 text \(line 2\)"),
        ("a.csv", CSV.encode("utf-16-le"), "UTF-8"),
        ("a.csv", "prompt,answer\n", "is empty"),
        ("a.csv", "prompt,answer,answer\na,1,2", "two columns named `answer`"),
        ("a.jsonl", LINES + '{"prompt": "a"', "row 3"),
        ("a.jsonl", LINES + '{"prompt": NaN, "answer": 1}', "row 3 .* nothing in `prompt`"),
        ("a.jsonl", LINES + '{"prompt": "\\ud83d", "answer": 1}', "row 3 .* half of a character"),
        ("a.jsonl", LINES + "[]", "row 3 .* not an object"),
        ("a.jsonl", LINES + '{"prompt": [1], "answer": 1}', "row 3"),
        ("a.jsonl", LINES + jsonl([{"prompt": CHAT, "answer": 1}]), "row 3 .* mixes plain text"),
        ("a.jsonl", jsonl([{"prompt": [user(None)], "answer": 1}]), "message 1 has no content"),
        ("a.jsonl", jsonl([{"prompt": [calling("{'a': 1}")], "answer": 1}]), "not a JSON object"),
        ("a.jsonl", jsonl([{"prompt": [user("a", weight=0.5)], "answer": 1}]), "weight of 0.5"),
        ("a.json", json.dumps(ROWS)[:-1], "must follow row 2"),
        ("a.json", json.dumps(ROWS) * 2, "text follows the list"),
        ("a.json", '{"a":' * 10**5, "limit of 64 levels"),
        ("a.json", '{"a":' * 65 + "1" + "}" * 65, "limit of 64 levels"),
        ("a.json", '{"a": ' + "1" * 5000 + "}", "too many digits"),
        ("a.jsonl", jsonl(ROWS[0] | {str(number): 1} for number in range(2000)), "row 999 .* limit of 1000 columns"),
        ("a.parquet", "PAR1", "cannot be read"),
        ("a.xlsx", "", "Save it as"),
    ],
    ids=short,
)
def test_a_bad_file_is_refused_with_its_cause_and_row(tmp_path, name, content, cause):
    with pytest.raises(InputError, match=cause):
        read(tmp_path, name, content)


@pytest.mark.parametrize(("name", "start"), [("a.csv", CSV + '"'), ("a.jsonl", LINES + '{"prompt": "')])
def test_a_row_past_the_limit_is_refused(tmp_path, monkeypatch, name, start):
    monkeypatch.setattr(files, "MAX_ROW_CHARACTERS", 1000)
    with pytest.raises(InputError, match=r"line [34]\)? is longer than the limit of 1000"):
        read(tmp_path, name, start + "x" * 2000)


@pytest.mark.parametrize("answer", ["3,5", "#DIV/0!", "2024-01-05", "(99)", "99-", "none"])
def test_an_answer_without_a_clear_number_is_refused_by_its_row(tmp_path, answer):
    columns = Columns({"answer": "answer"}, [{"prompt"}], numeric_answer=True)
    with pytest.raises(InputError, match=r"row 3 \(line 4\) has no number"):
        read(tmp_path, "a.csv", f'{CSV}a,"{answer}"\n', columns)


@pytest.mark.parametrize("name", ["a.json", "a.jsonl", "a.csv"])
def test_a_large_file_takes_the_memory_of_a_small_one(tmp_path, name):
    rows = [{"prompt": f"{number} " + "x" * 50_000, "answer": "1"} for number in range(1000)]
    as_csv = "prompt,answer\n" + "".join(f"{row['prompt']},1\n" for row in rows)
    path = write(tmp_path / name, {"a.json": json.dumps(rows), "a.jsonl": jsonl(rows), "a.csv": as_csv}[name])
    in_arrow = pyarrow.total_allocated_bytes()
    tracemalloc.start()
    try:
        dataset = from_files([path], GRPO)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak + pyarrow.total_allocated_bytes() - in_arrow < path.stat().st_size / 4
    assert (len(dataset), dataset[-1]) == (1000, rows[-1])


def test_a_parquet_file_of_one_row_group_is_not_held_in_memory(tmp_path, monkeypatch):
    texts = [random.Random(number).randbytes(2000).hex() for number in range(10_000)]
    table = pyarrow.table({"prompt": texts, "answer": ["1"] * len(texts)})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    held = [pyarrow.total_allocated_bytes()]
    cast = arrow.table_cast
    monkeypatch.setattr(arrow, "table_cast", lambda *args: held.append(pyarrow.total_allocated_bytes()) or cast(*args))
    dataset = convert.read_parquet(tmp_path / "a.parquet")
    assert 0 < max(*held, pyarrow.total_allocated_bytes()) - held[0] < table.nbytes / 2
    assert dataset[-1]["prompt"] == texts[-1]


def test_a_file_is_read_once_until_its_content_changes(tmp_path, monkeypatch):
    reads = []
    monkeypatch.setattr(convert, "read_rows", lambda *args: reads.append(args) or files.read_rows(*args))
    path = write(tmp_path / "a.csv", CSV)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda _: list(from_files([path], GRPO)), range(4))) == [ROWS] * 4
    assert len(reads) == 1
    before = path.stat()
    write(path, CSV.replace("007", "008"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert from_files([path], GRPO)[0]["answer"] == "008"
