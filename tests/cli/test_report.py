import pytest

from erl.cli.report import main
from tests.report.folders import steps, write_run


@pytest.fixture(autouse=True)
def runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate("ab"):
        write_run(tmp_path / name, steps(3), settings={"seed": seed})


@pytest.mark.parametrize(
    ("arguments", "output", "title"),
    [
        ("a", "a/report.html", "a"),
        ("a b", "report.html", "2 runs"),
        ("a --output new/x.html b", "new/x.html", "2 runs"),
    ],
)
def test_the_page_is_written_and_its_path_printed(tmp_path, capsys, arguments, output, title):
    assert main(arguments.split()) == 0
    assert capsys.readouterr().out == f"{output}\n"
    assert f"<h1>{title}</h1>" in (tmp_path / output).read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("missing", "missing is not a run folder"),
        ("a .", "Runs inside it: a, b"),
        ("a --output b", "b exists and is not an HTML file"),
        ("a --output a/metrics.jsonl", "a/metrics.jsonl exists and is not an HTML file"),
        ("a --output a/run.json/x.html", "Cannot write a/run.json/x.html"),
    ],
)
def test_wrong_input_exits_2_and_changes_nothing(tmp_path, capsys, arguments, message):
    def contents():
        return {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}

    before = contents()
    assert main(arguments.split()) == 2
    assert message in capsys.readouterr().err
    assert contents() == before
