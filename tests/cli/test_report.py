import csv

import pytest

from erl.cli.report import main
from tests.report.folders import reaching, write_run


@pytest.fixture(autouse=True)
def runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate("ab"):
        write_run(tmp_path / name, reaching(10 + 20 * seed), settings={"seed": seed})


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


def test_the_cost_of_a_chosen_success_is_in_the_page_and_in_the_csv(tmp_path, capsys):
    assert main(["a", "b", "--success", "0.625", "--csv", "runs.csv"]) == 0
    assert capsys.readouterr().out == "report.html\nruns.csv\n"
    assert '<option value="0.625" selected>62.5%</option>' in (tmp_path / "report.html").read_text()
    rows = csv.DictReader((tmp_path / "runs.csv").read_text().splitlines())
    assert [(row["goal"], row["steps_to_goal"]) for row in rows] == [("0.625", steps) for steps in ("20", "10", "30")]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("missing", "missing is not a run folder"),
        ("a .", "Runs inside it: a, b"),
        ("a --output b", "b exists and is not an HTML file"),
        ("a --output a/metrics.jsonl", "a/metrics.jsonl exists and is not an HTML file"),
        ("a --csv a/metrics.jsonl", "a/metrics.jsonl is not free for a CSV file"),
        ("a --output x.html --csv x.html", "x.html is not free for a CSV file"),
        ("a --success 80", "--success is a share above 0 and at most 1, such as 0.8, not 80"),
        ("a --success nan", "--success is a share"),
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
