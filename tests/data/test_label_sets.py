"""Every way of writing which classes are true gives the same matrix."""

import io
import json

import numpy as np
import pandas
import pytest

import edgefuse
from edgefuse.config.loading import load_config
from edgefuse.data import read_data, read_stream

CLASSES = ["cat", "dog", "sea lion"]
MATRIX = np.array([[1, 0, 1], [0, 0, 0], [np.nan] * 3, [0, 1, 0]])
NAMES = [["cat", "sea lion"], [], None, ["dog"]]
COLUMNS = {
    "a matrix": MATRIX,
    "lists of marks": [[1, 0, 1], [False] * 3, [None] * 3, ["no", "yes", "no"]],
    "lists of names": NAMES,
    "sets and tuples": [{"cat", "sea lion"}, (), float("nan"), "dog"],
    "semicolons": ["cat;sea lion", "[]", "", "dog;"],
    "loose typing": [" Sea_Lion ; CAT", " [ ] ", "NA", "Dog"],
    "commas and bars": ["cat, sea lion", "[]", "", "dog|dog"],
    "JSON": [json.dumps(names) for names in NAMES],
    "as Python prints": [str(names or []) if names is not None else "" for names in NAMES],
    "as numpy prints": [str(np.array(NAMES[0])), *map(str, MATRIX[1:])],
    "objects": [dict(zip(CLASSES, row, strict=True)) for row in MATRIX.tolist()],
    "a frame, by name": pandas.DataFrame(MATRIX, columns=CLASSES).iloc[:, ::-1],
}


def config_of(classes=CLASSES):
    return load_config({"classes": classes, "multi_label": True, "signals": {"x": "category"}})[0]


def labels_of(column, classes=CLASSES):
    rows = {"x": ["a"] * len(column), "label": column}
    return read_data(rows, config_of(classes), labelled=True).labels


@pytest.mark.parametrize("way", COLUMNS)
def test_a_column(way):
    np.testing.assert_array_equal(labels_of(COLUMNS[way]), MATRIX)


@pytest.mark.parametrize(
    "text",
    [
        "x,label\na,cat;sea lion\na,[]\na,\na,dog\n",
        'x;label\na;"cat;sea lion"\na;[]\na;\na;dog\n',
        "x,label.dog,label.cat,label.sea lion\na,0,1,1\na,0,0,0\na,,,\na,1,0,0\n",
        "x;Label.Cat;Label.Dog;Label.Sea Lion\na;TRUE;no;1,0\na;0;0;0\na;NA;;\na;0;1;0\n",
        "".join(json.dumps({"x": "a", "label": names}) + "\n" for names in NAMES),
        pandas.DataFrame({"x": "a", "label": NAMES}).to_csv(),
    ],
)
def test_a_file(tmp_path, text):
    (tmp_path / "rows.csv").write_text(text)
    np.testing.assert_array_equal(read_data(tmp_path / "rows.csv", config_of()).labels, MATRIX)
    live = [row for part in read_stream(io.BytesIO(text.encode()), config_of()) for row in part]
    assert live == [{"x": "a"}] * 4


def test_a_class_left_out_of_an_object_is_unknown():
    np.testing.assert_array_equal(labels_of([{"dog": True}]), [[np.nan, 1, np.nan]])


def test_classes_that_are_numbers():
    found = labels_of(["0;2", [1], 2, [0, 1, 2], [0, 1, 1], ["0", "1", "2"]], ["0", "1", "2"])
    assert found.tolist() == [[1, 0, 1], [0, 1, 0], [0, 0, 1], [1, 1, 1], [0, 1, 1], [1, 1, 1]]


@pytest.mark.parametrize(
    ("column", "message"),
    [
        (["cat", "cat;dgo"], "row 2.*Did you mean 'dog'"),
        (["none"], r"\[\] for none"),
        (np.array([0, 2]), "not a class"),
        (np.array([[0, 1, 0], [1, -1, 0]]), "row 2.*'dog' is marked -1"),
        (np.ones((4, 2)), r"shape \(4, 3\), not \(4, 2\)"),
        (pandas.DataFrame(MATRIX, columns=["dog", "cat", "seal"]), "none for 'sea lion'"),
    ],
)
def test_errors_name_the_cause(column, message):
    with pytest.raises(edgefuse.DataError, match=message):
        labels_of(column)
