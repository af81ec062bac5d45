"""A model's own labels, matched with the classes by name."""

import numpy as np
import pandas as pd
import pytest

import edgefuse
from edgefuse.config.label_files import parse_labels
from tests.helpers import one_signal, runtime_of
from tests.media.makers import described_tflite, refused, watcher, with_properties
from tests.model_makers import onnx_dense, onnx_graph

CLASSES = ["cat", "dog", "fox"]


def named(folder, names, **keys):
    return with_properties(onnx_dense(folder / "m.onnx", np.eye(len(names)), **keys), names=names)


def zipmap(folder, names):
    onnx = pytest.importorskip("onnx")
    helper, keys = onnx.helper, {"domain": "ai.onnx.ml", "classlabels_strings": names}
    scores = helper.make_map_type_proto(8, helper.make_tensor_type_proto(1, []))
    outputs = {"y": helper.make_sequence_type_proto(scores)}
    return onnx_graph(folder / "m.onnx", [("ZipMap", ["x"], ["y"], keys)], {"x": [1, 3]}, outputs)


def label_of(model, reading, classes=CLASSES, **keys):
    return (
        runtime_of(one_signal("logits", classes, model=model, **keys)).decide({"x": reading}).label
    )


@pytest.mark.parametrize("make", [named, zipmap])
def test_columns_go_by_the_names_in_the_model(tmp_path, make):
    assert label_of(make(tmp_path, ["Fox", "cat", "dog"]), [9, 0, 0]) == "fox"
    assert label_of(make(tmp_path, ["a", "b", "c"]), [9, 0, 0]) == "cat"  # no match: by position
    assert label_of(make(tmp_path, ["cat", "dog", "vixen"]), [0, 0, 9]) == "fox"
    model = make(tmp_path, ["bear", "cat", "dog"])
    with refused("ConfigError", r"has no 'fox'.*`map: \{fox: \[bear\]\}`"):
        label_of(model, [9, 0, 0])
    assert label_of(model, [9, 0, 0], map={"fox": "bear"}) == "fox"


def test_tflite_metadata_gives_labels_and_scaling_unless_the_config_does(tmp_path):
    model, frame = described_tflite(tmp_path / "m.tflite", CLASSES[::-1], 100, 50), (9, 9, 3)
    pixels = np.full(frame, [200, 100, 0], np.uint8)
    assert label_of(model, pixels) == "fox"
    assert watcher(model, CLASSES)(pixels).tolist() == [2, 0, -2]
    assert watcher(model, CLASSES)(np.ones((8, 8, 3))).tolist() == [1, 1, 1]  # floats: as they are
    assert watcher(model, CLASSES, input={"std": 100})(pixels).tolist() == [2, 1, 0]
    assert label_of(model, pixels, labels=CLASSES) == "cat"


@pytest.mark.parametrize("form", [dict, pd.Series])
def test_a_reading_that_carries_names_goes_by_them(form):
    runtime = runtime_of(one_signal("logits", CLASSES))
    assert runtime.decide({"x": form({"fox": 9.0, "cat": 0.0, "dog": 0.0})}).label == "fox"
    assert runtime.decide({"x": form({0: 9.0, 1: 0.0, 2: 0.0})}).label == "cat"
    with refused("ReadingError", "none is 'fox'"):
        runtime.decide({"x": form({"vixen": 9.0, "cat": 0.0, "dog": 0.0})})
    frame = pd.DataFrame({"fox": [9.0], "cat": 0.0, "dog": 0.0})
    rows = frame if form is pd.Series else frame.to_dict("records")
    assert runtime.decide_batch({"x": rows}).labels.tolist() == ["fox"]


def test_a_softmax_is_summed_by_class_and_the_rest_is_something_else():
    keys = {"labels": ["tabby", "car", "tabby", "pug", "Person"], "map": {"pet": ["tabby", "pug"]}}
    shares = np.array([0.1, 0.4, 0.2, 0.25, 0.05])
    for kind, reading in (("probabilities", shares), ("logits", np.log(shares) + 7)):
        runtime = runtime_of(one_signal(kind, ["person", "pet", "other"], **keys))
        found = runtime.decide({"x": reading}).probabilities
        np.testing.assert_allclose(found, [0.05, 0.55, 0.4], atol=2e-3)
        np.testing.assert_allclose(runtime.decide_batch({"x": [reading]}).probabilities[0], found)
    best = runtime_of(one_signal("scores", ["person", "pet"], **keys)).decide({"x": shares})
    assert best.outputs["x"] == pytest.approx([0.05, 0.25])


def test_mistakes_name_the_choices():
    def fit(classes, **keys):
        edgefuse.fit(one_signal("scores", classes, labels=["Dog", "Siren", "Rain"], **keys))

    with refused("ConfigError", r"map.alarm: the model has no label 'Sirene'.*Siren, "):
        fit(["dog", "alarm"], map={"alarm": ["Sirene"]})
    with refused("ConfigError", r"no signal can see 'alarm'.*Dog, Siren, Rain"):
        fit(["dog", "alarm"])
    with refused("ConfigError", "'alram' is not a class. Did you mean 'alarm'"):
        fit(["dog", "alarm"], map={"alram": ["Siren"]})
    fit(["dog", "alarm"], map={"alarm": []})


@pytest.mark.parametrize(
    "text",
    [
        "0 cat\n1 dog\n",
        "1: cat\r\n2: dog\r\n\r\n",
        "n01440764 cat\nn01443537 dog",
        'index,mid,display_name\n0,/m/1,cat\n1,/m/2,"dog"',
        'Our labels\n"Name";"ID";"Notes"\ndog;1;new\n;;\ncat;0;',
        '["cat", "dog"]',
        "{1: 'dog', 0: 'cat'}",
    ],
)
def test_label_files_as_they_are_published(text):
    assert parse_labels(text) == ("cat", "dog")


def test_names_that_start_with_a_number_or_repeat(tmp_path):
    assert parse_labels("1 euro\n5 euro") == ("1 euro", "5 euro")
    (names := tmp_path / "names.txt").write_text("0 crane\n1 heron\n2 crane\n", "utf-8-sig")
    every = {"classes": names, "signals": {"x": {"kind": "logits"}}}
    assert runtime_of(every).decide({"x": [0, 0, 9]}).label == "crane (2)"
    some = runtime_of(one_signal("scores", ["heron", "crane"], labels=names))
    assert [some.decide({"x": x}).label for x in np.eye(3)] == ["crane", "heron", "crane"]


def test_classes_that_a_model_cannot_tell_apart_share_a_label():
    signal = {"kind": "probabilities", "labels": ["pet", "fox"]}
    config = {
        "classes": CLASSES,
        "signals": {"x": signal | {"map": {"cat": ["pet"], "dog": ["pet"]}}},
    }
    decision = edgefuse.load(edgefuse.fit(config)).decide({"x": [0.8, 0.2]})
    assert decision.probabilities == pytest.approx([0.4, 0.4, 0.2], abs=0.01)


@pytest.mark.parametrize(
    "text",
    ['{"0": "cat",\n"1": null}', '{"id2label":\n{"0": "cat"}}', '// exported\n["cat", "dog"]'],
)
def test_json_that_is_no_list_of_names_is_not_read_as_lines(tmp_path, text):
    (tmp_path / "names.json").write_text(text)
    with pytest.raises(edgefuse.ConfigError, match="no list of names"):
        edgefuse.fit({"classes": tmp_path / "names.json", "signals": {"x": "logits"}})
