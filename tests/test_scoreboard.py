"""The scoreboard keeps what it measured, and shows its losses."""

from types import SimpleNamespace

import pytest

from bench import pages, report, results
from bench.report import Row

ROWS = [
    Row("cpu", "float32", "ahead", "k", 1, "GFLOP/s", 1 / 3e3, {"A": 4 / 3e3, "B": 9 / 3e3}, 6e3),
    Row("cpu", "float32", "behind", "k", 1, "GFLOP/s", 2e-3, {"A": 2e-3, "B": 1e-3}, 6e3),
]


@pytest.fixture
def board(monkeypatch, tmp_path):
    monkeypatch.setattr(results, "FOLDER", tmp_path)
    board = results.Board("2 cores", "a processor", {})
    board.save("convolution", ROWS, {"peer": "1.0.20261020"})
    return board


def test_a_suite_replaces_only_its_own_run(board):
    board.save("filters", ROWS, {"peer": "2"})
    board.save("filters", ROWS[:1], {"peer": "3"})
    (saved,) = results.saved()
    assert [row.ratio for row in saved.rows("convolution")] == pytest.approx([4, 0.5], 1e-3)
    assert len(saved.rows("filters")) == 1
    assert "| peer 1.0.20261020, peer 3 |" in "\n".join(pages.performance([saved]))


def test_means_shares_and_losses(board):
    (line,) = (line for line in pages.performance(results.saved()) if "| float32 |" in line)
    share, means, worst = line.strip("| ").split(" | ")[-3:]
    assert share == "20%, 50%"
    assert means == "1.41× the fastest<br>2.00× A<br>2.12× B"
    assert worst == "**0.50×** behind"


def test_a_rival_counts_even_if_the_first_row_lacks_it():
    alone = ROWS[0]._replace(name="alone", peers={"our reference": 1})
    met = ROWS[1]._replace(peers={"A": 1e-3, "our reference": 1})
    assert list(report.means([alone, met])) == ["A", "our reference"]
    assert report.worst_first([alone, met]) == [met]
    assert next(iter(report.means([alone, met, ROWS[0]]))) == report.FASTEST


@pytest.mark.parametrize(
    ("text", "message"),
    [('{"version": 1, "la', "damaged"), ("{}", "damaged"), ('{"version": 2}', "format 2")],
)
def test_a_file_that_cannot_be_read_is_named(board, text, message):
    board.path.write_text(text)
    with pytest.raises(SystemExit, match=f"2-cores.json .*{message}"):
        results.saved()


def test_a_package_is_not_taken_for_its_add_on(monkeypatch):
    installed = {"numba-cuda": "0.30", "numba": "0.68", "cupy-cuda13x": "14.2"}
    found = [SimpleNamespace(name=name, version=version) for name, version in installed.items()]
    monkeypatch.setattr(results.importlib.metadata, "distributions", lambda: found)
    software = results.software("cpu")
    assert (software["numba"], software["cupy"]) == ("0.68", "14.2")


def test_the_readme_has_each_of_its_rows_and_at_most_ten():
    rows = [line for line in pages.headlines(results.saved()) if line.startswith("|")][2:]
    assert len(rows) == len(pages.README_ROWS) <= 10
