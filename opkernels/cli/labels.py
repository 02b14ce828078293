"""This module reads the names of a model's classes. A file's suffix gives its format."""

import csv
import io
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from opkernels.cli import messages

_DELIMITERS = {".csv": ",", ".tsv": "\t"}
_UNREAD = (".yaml", ".yml", ".xml", ".pbtxt", ".xls", ".xlsx", ".pkl", ".npy", ".mat")
_FORMATS = "give a .json, .csv or .tsv file, or text with one label on each line"
_LABEL_HEADINGS = ("displayname", "classname", "labelname", "name", "label", "class")


def read(path: Path) -> list[str]:
    """Return the file's labels, in the order of the classes."""
    suffix = path.suffix.lower()
    try:
        if suffix in _UNREAD:
            raise ValueError(f"{suffix[1:].upper()} is not supported; {_FORMATS}")
        text = path.read_text("utf-8-sig").rstrip()
        if "\0" in text:
            raise UnicodeError
        if not text:
            labels = []
        elif suffix == ".json":
            labels = _from_json(json.loads(text))
        elif suffix in _DELIMITERS:
            labels = _from_table(text, _DELIMITERS[suffix])
        else:
            labels = _from_lines(text.split("\n"))
    except OSError as error:
        raise OSError(f"cannot read labels from {path}: {error.strerror}") from error
    except UnicodeError as error:
        raise ValueError(f"{path} is not in UTF-8; convert it to UTF-8") from error
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error
    except csv.Error as error:
        raise ValueError(f"{path} is not valid CSV: {error}") from error
    except ValueError as error:
        raise ValueError(f"cannot read labels from {path}: {error}") from error
    if not labels:
        raise ValueError(f"{path} has no labels")
    return labels


def of_model(model: str) -> tuple[str, ...]:
    """Return ImageNet's class names for timm's ImageNet checkpoints, which leave them out."""
    if not (model.startswith("timm/") and model.endswith("in1k")):
        return ()
    from opkernels.net.formats import hub

    return hub.imagenet_labels()


def per_class(labels: Sequence[str], classes: int, file: Path | None) -> list[str | None]:
    """Return one label, or None, for each class."""
    counts = f"{len(labels)} labels, and the model has {classes} classes"
    if len(labels) == classes:
        return list(labels)
    if (len(labels), classes) == (1000, 1001):
        messages.note(f"there are {counts}; assuming that the first is TensorFlow's background")
        return ["background", *labels]
    if (len(labels), classes) == (1001, 1008):
        messages.note(f"there are {counts}; assuming that the last 7 are unused, as in inception5h")
        return [*labels, *[None] * 7]
    if file:
        raise ValueError(f"{file} has {counts}")
    return [None] * classes


def _from_lines(lines: list[str]) -> list[str]:
    """Take each line as a label, unless that would print another format's syntax as labels."""
    lines = [line.strip() for line in lines]
    if re.match(r"""[\[{]\s*(["'\[{]|\d+\s*:)""", "".join(lines)) and lines[-1][-1] in "]}":
        raise ValueError("it holds JSON or a Python literal; give it as JSON, in a .json file")
    # The first line of a table may be its header.
    rows = lines[1:] or lines
    if all(re.match(r'"?\d+"?\s*[,;\t]\s*[^\d\s]|.*[^\d\s]\s*[,;\t]\s*\d+$', row) for row in rows):
        raise ValueError(
            "its lines have an index; give it as CSV with commas in a .csv file, or tabs in a .tsv"
        )
    return lines


def _from_json(value: Any) -> list[str]:
    if isinstance(value, dict):
        value = value.get("id2label", value)  # The file may be a Transformers config.json.
    if isinstance(value, list):
        return list(map(_label_in_json, value))
    if isinstance(value, dict) and all(type(index) is int for index in value.values()):
        return _by_index([(index, label) for label, index in value.items()])
    if isinstance(value, dict) and all(index.isdecimal() for index in value):
        return _by_index([(int(index), _label_in_json(label)) for index, label in value.items()])
    raise ValueError("its JSON must be a list of labels, or an object that pairs them with indices")


def _label_in_json(entry: Any) -> str:
    match entry:
        case str(label):
            return label
        # imagenet_class_index.json puts a WordNet ID before each label.
        case [str(identifier), str(label)] if re.fullmatch(r"n\d+", identifier):
            return label
    raise ValueError(f"a label in JSON must be a string, not {json.dumps(entry):.60}")


def _from_table(text: str, delimiter: str) -> list[str]:
    """Read labels beside a column of indices, or one label from each row if there is none."""
    table = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    cells = ([cell.strip() for cell in row] for row in table)
    rows = [row for row in cells if any(row)]
    body = rows[1:] or rows
    width = min(map(len, body), default=0)
    at = next((i for i in range(width) if all(_is_index(row[i]) for row in body)), None)
    if at is None or width == 1:
        if numbered := [row for row in rows if len(row) > 1 and any(map(_is_index, row))]:
            raise ValueError(
                f"only some of its CSV rows have an index, such as {numbered[0]}; give every row"
                " an index and a label, below at most one header"
            )
        return _without_indices(rows)
    if len(rows[0]) > at and _is_index(rows[0][at]):
        body, headings = rows, []
    else:
        headings = _headings(rows[0])
    others = {i for row in body for i, cell in enumerate(row) if cell} - {at}
    if len(others) > 1 and all(len(row) == len(headings) for row in body):
        named = [i for name in _LABEL_HEADINGS for i in sorted(others) if headings[i] == name]
        others = set(named[:1])
    if len(others) != 1 or max(others) >= min(map(len, body)):
        raise ValueError(
            'its CSV rows must be an index and a label, or have a column headed "name" or "label".'
            " A label that has a comma needs quotes"
        )
    (column,) = others
    return _by_index([(int(row[at].partition(".")[0]), row[column]) for row in body])


def _without_indices(rows: list[list[str]]) -> list[str]:
    """Take the column that a header names, or the one after WordNet IDs, or else whole rows."""
    headings = _headings(rows[0]) if rows else []
    named = [headings.index(name) for name in _LABEL_HEADINGS if name in headings]
    if named and all(len(row) == len(headings) for row in rows):
        return [row[named[0]] for row in rows[1:]]
    if all(len(row) > 1 and re.fullmatch(r"n\d+", row[0]) for row in rows):
        rows = [row[1:] for row in rows]
    return _from_lines([", ".join(filter(None, row)) for row in rows]) if rows else []


def _headings(row: list[str]) -> list[str]:
    return [re.sub(r"[\W_]", "", cell.lower()) for cell in row]


def _is_index(cell: str) -> bool:
    return bool(re.fullmatch(r"-?\d+(\.0+)?", cell))


def _by_index(pairs: list[tuple[int, str]]) -> list[str]:
    labels = dict(pairs)
    if missing := [index for index in range(len(pairs)) if index not in labels]:
        raise ValueError(
            f"its {len(pairs)} indices must run from 0 to {len(pairs) - 1}, each once,"
            f" but {missing[0]} is missing (in JSON, a repeated key counts once)"
        )
    return [labels[index] for index in range(len(pairs))]
