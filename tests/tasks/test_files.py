import csv
import gzip
import io
import json

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from erl.errors import InputError
from erl.system.progress import listening
from erl.tasks import csv_rows, json_rows
from erl.tasks import files as task_files
from erl.tasks.files import stream_rows

ROWS = [{"prompt": "Café, or tea?", "answer": "1,5"}, {"prompt": 'Say "hi"', "answer": "007"}]
LINES = "".join(json.dumps(row) + "\n" for row in ROWS)
COLUMNS = {name: [row[name] for row in ROWS] for name in ROWS[0]}
CSV = 'prompt,answer\n"Café, or tea?","1,5"\n"Say ""hi""",007\n'
SEMICOLONS = 'prompt;answer\nCafé, or tea?;1,5\n"Say ""hi""";007\n'
SAVED = {
    "clean.csv": CSV,
    "semicolons.csv": SEMICOLONS,
    "hint.csv": "sep=;\n" + SEMICOLONS,
    "tabs.tsv": SEMICOLONS.replace(";", "\t"),
    "blank-rows.csv": "\n" + CSV.replace("\n", "\n,\n\n"),
    "title.csv": "My tasks\n" + CSV,
    "padded-title.csv": "Tasks;\n;\n" + SEMICOLONS,
    "title-with-comma.csv": "Tasks, March\n\n" + SEMICOLONS,
    "comments.csv": "# exported today\n# by a script\n" + CSV,
    "empty-columns.csv": CSV.replace("\n", ",,\n"),
    "pandas-index.csv": ',prompt,answer\n0,"Café, or tea?","1,5"\n1,"Say ""hi""",007',
    "spaces.csv": 'prompt , answer\n"Café, or tea?", "1,5"\n"Say ""hi""", 007 \n',
    "joined.csv": CSV.replace('5"\n', '5"\n\ufeffprompt,answer\n'),
    "lines.jsonl": LINES,
    "blank-lines.jsonl": "\n" + LINES.replace("\n", "\n  \n"),
    "lines-named.json": LINES,
    "list-named.jsonl": json.dumps(ROWS),
    "no-suffix": LINES,
    "pretty.json": json.dumps(ROWS, indent=2),
    "pretty.jsonl": "".join(json.dumps(row, indent=2) for row in ROWS),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "columns.json": json.dumps(COLUMNS),
    "pandas.json": json.dumps({name: dict(enumerate(cells)) for name, cells in COLUMNS.items()}),
    "split.json": json.dumps({"columns": list(COLUMNS), "data": [list(row.values()) for row in ROWS]}),
}


def read_rows(*arguments):
    return list(stream_rows(*arguments))


def read(tmp_path, name, content, expect=()):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return [row.values for row in read_rows(tmp_path / name, expect)]


@pytest.mark.parametrize("name", SAVED)
def test_every_way_of_saving_gives_the_clean_rows(tmp_path, name):
    assert read(tmp_path, name, SAVED[name]) == ROWS


def test_a_column_named_row_idx_is_not_taken_for_the_hubs_wrapper(tmp_path):
    plain = [{"row_idx": 0, **ROWS[0]}]
    assert read(tmp_path, "plain.json", json.dumps({"rows": plain})) == plain
    assert read(tmp_path, "hub.json", json.dumps({"rows": [{"row_idx": 0, "row": ROWS[0]}]})) == ROWS[:1]


def test_columns_that_pandas_has_numbered_are_named_by_text(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps({"columns": [0, 1], "data": [["Who?", "Me"]]}))
    (row,) = read_rows(tmp_path / "a.json")
    with pytest.raises(InputError, match=r"no value for prompt\. Its columns: 0, 1"):
        row.need("prompt")


def test_excel_unicode_text_and_gzip_are_read(tmp_path):
    assert read(tmp_path, "a.txt", SAVED["tabs.tsv"].replace("\n", "\r\n").encode("utf-16")) == ROWS
    assert read(tmp_path, "a.jsonl.gz", gzip.compress(LINES.encode())) == ROWS


def test_parquet_shards_are_read_in_order_by_a_pattern(tmp_path):
    for number, row in enumerate(ROWS):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), tmp_path / f"train-{number}.parquet")
    rows = read_rows(tmp_path / "train-*.parquet")
    assert [(row.number, row.values) for row in rows] == list(enumerate(ROWS))
    assert rows[1].where.endswith("train-1.parquet, row 1")


@pytest.mark.parametrize("top", ["", "My digits\n\n", "# exported: today\n"])
def test_one_column_needs_no_delimiter(tmp_path, top):
    assert read(tmp_path, "a.csv", top + "secret\n3\n\n7\n") == [{"secret": "3"}, {"secret": "7"}]


def test_an_expected_column_finds_the_header_below_a_title_of_the_same_width(tmp_path):
    assert read(tmp_path, "a.csv", "Exported,today\n" + CSV, ["prompt"]) == ROWS


def test_commas_on_the_lines_of_a_quoted_cell_do_not_outvote_the_delimiter(tmp_path):
    assert read(tmp_path, "a.csv", 'left;right\nx;"a,b\nc,d\ne,f"\n') == [{"left": "x", "right": "a,b\nc,d\ne,f"}]


@pytest.mark.parametrize(
    ("last", "reported"), [("Total,x,8", True), (",Sum:,8", True), ("3,A word for all?,total", False)]
)
def test_a_sum_row_is_reported(tmp_path, caplog, last, reported):
    read(tmp_path, "a.csv", f"id,prompt,answer\n1,Two fours?,8\n{last}\n")
    assert ("line 3 looks like a spreadsheet's sum" in caplog.text) == reported


def test_hyphens_are_values_unless_they_rule_a_line_which_is_reported(tmp_path, caplog):
    rows = read(tmp_path, "a.csv", "sign|name\n:---|---\n-|-\n---|--\n--------\n")
    assert rows == [{"sign": "-", "name": "-"}, {"sign": "---", "name": "--"}]
    assert [line in caplog.text for line in ("line 2", "line 3", "line 4", "line 5")] == [True, False, False, True]


def test_parquet_values_of_the_json_type_are_decoded_at_any_depth(tmp_path):
    spelled = pyarrow.array(['"é"', '{"a": null}', None], pyarrow.json_())
    inner = pyarrow.ListArray.from_arrays([0, 1, 2, 3], pyarrow.StructArray.from_arrays([spelled], ["value"]))
    pyarrow.parquet.write_table(
        pyarrow.table({"top": spelled, "inner": inner, "text": ["1"] * 3}), tmp_path / "a.parquet"
    )
    expected = [{"top": value, "inner": [{"value": value}], "text": "1"} for value in ("é", {"a": None}, None)]
    assert [row.values for row in read_rows(tmp_path / "a.parquet")] == expected
    assert list(stream_rows(tmp_path / "a.parquet", keep_nulls=False))[1].values == expected[1]


def test_lines_are_counted_through_blank_rows_and_quoted_line_breaks(tmp_path):
    (tmp_path / "a.csv").write_text('Title\n\nboard,size\n" #\n##",2\n\nx,1\n')
    first, second = read_rows(tmp_path / "a.csv")
    assert first.values["board"] == " #\n##"
    assert (first.where[-6:], second.where[-6:]) == ("line 4", "line 7")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", LINES + '\n{"prompt": oops}\n', "a.jsonl, line 4: not valid JSON"),
        ("a.jsonl", '{"a": 1\n{"a": 2}\n', "a.jsonl, line 1: not valid JSON"),
        ("a.jsonl", LINES + "3\n", "line 3: a row must be an object"),
        ("a.jsonl", '{"a": 1, "a": 2}', "'a' is given twice"),
        ("a.jsonl", '{"a": ' + "[" * 100_000, "nested too deeply"),
        ("a.jsonl", '{"a": ' + "[" * 201 + "]" * 201 + "}", "line 1: the row is nested too deeply"),
        ("a.csv", CSV + "x,y" * 100 + "\0\n", "NUL"),
        ("a.json", json.dumps(ROWS)[:-1], "cut short"),
        ("a.json", json.dumps({"train": ROWS, "test": ROWS}), "several lists"),
        ("a.json", "[]", "no rows"),
        ("a.csv", "", "no rows"),
        ("a.csv", "prompt,answer\n", "no rows"),
        ("a.csv", "a,b\n1,2,3\n4,5,6\n", "a.csv, line 2: 3 value"),
        ("a.csv", "prompt\nHello, you\nHi, there\n", "a.csv, line 2: 2 value"),
        ("a.csv", 'a,b\n1,2\n"3,4\n5,6\n', "a.csv, line 3: unexpected end"),
        ("a.csv", "a,a\n1,2\n", "'a' twice"),
        ("a.xlsx", b"PK\x03\x04", "spreadsheet"),
        ("a.parquet", "version https://git-lfs", "git lfs pull"),
        ("a.parquet", "PAR1", "not a whole parquet"),
        ("a.jsonl.gz", gzip.compress(LINES.encode(), mtime=0)[:-9], "ended before"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, name, content)


def test_missing_files_and_folders_are_refused(tmp_path):
    with pytest.raises(InputError, match="no such file"):
        read_rows(tmp_path / "absent.csv")
    with pytest.raises(InputError, match="is a folder"):
        read_rows(tmp_path)


def test_a_file_past_a_limit_is_refused(tmp_path):
    with (tmp_path / "huge.jsonl").open("wb") as file:
        file.truncate(task_files.MAX_BYTES + 1)
    with pytest.raises(InputError, match="more than 2,048 MiB"):
        read_rows(tmp_path / "huge.jsonl")
    (tmp_path / "a.jsonl").write_text(LINES)
    assert len(list(stream_rows(tmp_path / "a.jsonl", max_rows=2))) == 2
    with pytest.raises(InputError, match="more than 1 rows"):
        list(stream_rows(tmp_path / "a.jsonl", max_rows=1))


@pytest.mark.parametrize("name", ["clean.csv", "blank-rows.csv", "lines.jsonl", "list-named.jsonl", "a.parquet"])
def test_too_many_rows_are_refused_before_most_are_handed_out(tmp_path, monkeypatch, name):
    monkeypatch.setattr(task_files, "_COUNT_AHEAD_AT", 2)
    for shard in range(10):
        if name in SAVED:
            (tmp_path / f"{shard}-{name}").write_text(SAVED[name])
        else:
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), tmp_path / f"{shard}-{name}")
    assert len(list(stream_rows(tmp_path / "*", max_rows=20))) == 20
    kept = []
    with pytest.raises(InputError, match="more than 19 rows"):
        kept.extend(stream_rows(tmp_path / "*", max_rows=19))
    assert len(kept) == 2


def test_an_endless_line_is_refused_before_it_is_held(tmp_path, monkeypatch):
    monkeypatch.setattr(csv_rows, "_MAX_LINE", 1000)
    file = io.StringIO("prompt,answer\n" + "a" * 100_000)
    with pytest.raises(InputError, match="line 2 is too long"):
        list(csv_rows.csv_rows(file, tmp_path, bool))
    assert file.tell() < 2000


def test_a_long_read_reports_its_progress(tmp_path):
    said = []
    with listening(lambda *report: said.append(report)):
        read(tmp_path, "a.jsonl", LINES * 1000)
    assert said[-1] == ("reading a.jsonl", 2000, 0)


@pytest.mark.parametrize("block", [1, 2, 7, 50])
def test_json_is_the_same_wherever_a_block_ends(tmp_path, monkeypatch, block):
    monkeypatch.setattr(json_rows, "_BLOCK", block)
    rows = [{"text": "é\\\U0001f600" * size, "parts": [1.5e-7, None, False, {"a": -size}]} for size in range(12)]
    assert read(tmp_path, "a.json", json.dumps(rows, indent=1)) == rows
    assert read(tmp_path, "a.jsonl", "\n".join(map(json.dumps, rows))) == rows
    assert read_rows(tmp_path / "a.jsonl")[-1].where.endswith("line 12")


CELLS = st.text('ab1 ,;|\t"\né', max_size=8).map(lambda inner: f"x{inner}x")


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=5), st.sampled_from(",;\t"))
def test_what_a_csv_writer_wrote_is_read_back(tmp_path_factory, cells, delimiter):
    saved = io.StringIO()
    csv.writer(saved, delimiter=delimiter).writerows([("left", "right"), *cells])
    rows = read(tmp_path_factory.mktemp("csv"), "a.csv", saved.getvalue())
    assert [(row["left"], row["right"]) for row in rows] == cells
