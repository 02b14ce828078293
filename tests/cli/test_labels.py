"""The files that `--labels` reads."""

import pytest

from opkernels.cli import labels


@pytest.fixture
def read(tmp_path):
    def from_text(suffix, text):
        (path := tmp_path / f"labels.{suffix}").write_bytes(text.encode())
        return labels.read(path)

    return from_text


@pytest.mark.parametrize(
    ("suffix", "text"),
    [
        ("json", '[\n"tench",\n"é, b",\n"c"\n]'),
        ("JSON", '\ufeff{"2": "c", "0": "tench", "1": "é, b"}'),
        ("json", '{"0": ["n01440764", "tench"], "1": ["n01", "é, b"], "2": ["n02", "c"]}'),
        ("json", '{"c": 2, "tench": 0, "é, b": 1}'),
        ("json", '{"model_type": "resnet", "id2label": {"0": "tench", "1": "é, b", "2": "c"}}'),
        ("csv", '2,c\n0,tench\n1,"é, b"\n'),
        ("csv", '\ufeffindex,label\r\n0, tench\r\n,\r\n1, "é, b"\r\n2,c\r\n'),
        ("csv", 'label,id\ntench,0\n"é, b",1\nc,2'),
        ("csv", 'index,mid,display_name\n0,/m/a,tench\n1,/m/b,"é, b"\n2,/m/c,c'),
        ("csv", '2.0,c\n0.0,tench\n1.0,"é, b"'),
        ("csv", "tench\né, b\nc"),
        ("csv", 'label\ntench\n"é, b"\nc'),
        ("csv", "n01,tench\nn02,é, b\nn03,c"),
        ("tsv", "0\ttench\n1\té, b\n2\tc"),
    ],
)
def test_every_format_gives_the_same_labels(read, suffix, text):
    assert read(suffix, text) == ["tench", "é, b", "c"]


@pytest.mark.parametrize("suffix", ["txt", "csv"])
@pytest.mark.parametrize("lines", [["2", "1", "0"], ["[blank]", "a", "[unk]"], ["20 km/h", "stop"]])
def test_lines_that_only_resemble_another_format(read, suffix, lines):
    assert read(suffix, "\n".join(lines)) == lines


@pytest.mark.parametrize(
    ("suffix", "text", "message"),
    [
        ("txt", '["a",\n"b",\n"c"]', "it holds JSON"),
        ("txt", "{0: 'a',\n 1: 'b'}", "or a Python literal"),
        ("txt", "1,b\n0,a", "as CSV"),
        ("csv", "id;name\n1;b\n0;a", "CSV with commas"),
        ("yaml", "- a\n- b", "YAML is not supported"),
        ("json", '["a",', "not valid JSON"),
        ("json", "[1, 2]", "must be a string, not 1"),
        ("json", '{"n01": "a"}', "must be a list of labels"),
        ("json", "[]", "has no labels"),
        ("json", '{"1": "a", "2": "b"}', "from 0 to 1, each once, but 0 is missing"),
        ("csv", "0,a\n0,b", "1 is missing"),
        ("csv", "0,a\n1,b, c", "needs quotes"),
        ("csv", "0,a\n1,b\nx,c", "only some of its CSV rows have an index"),
        ("csv", '0,"a\n1,b', "not valid CSV"),
        ("txt", "a\0\n\0b\0", "not in UTF-8"),
    ],
)
def test_other_files_are_refused_by_their_format(read, suffix, text, message):
    with pytest.raises(ValueError, match=message):
        read(suffix, text)


def test_a_guessed_background_is_told(capsys):
    assert labels.per_class(["a"] * 1000, 1001, None)[:2] == ["background", "a"]
    assert "assuming that the first" in capsys.readouterr().err
