"""Data and galleries as a folder with a subfolder for each class."""

import numpy as np
import pytest
from PIL import Image

import edgefuse
from edgefuse.config.loading import load_config
from edgefuse.data import read_data
from tests.helpers import cli
from tests.media.makers import mean_colour

PLAIN = {"classes": ["cat", "dog"], "signals": {"x": {"kind": "logits"}}}


def save(folder, files):
    for name, values in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with (folder / name).open("wb") as file:
            np.save(file, np.array(values, float))
    return folder


def test_a_folder_fits_as_its_rows_do(tmp_path):
    labels = np.arange(40) // 20
    x = np.random.default_rng(0).normal(size=(40, 2)) + 2 * np.eye(2)[labels]
    save(tmp_path, {f"{['Cat', 'dog/may'][labels[i]]}/{i:02}.npy": x[i] for i in range(40)})
    for litter in ("Cat/._00.npy", "Cat/Thumbs.db", ".cache/a.npy", "__MACOSX/a.npy", "notes.txt"):
        save(tmp_path, {litter: [0]})
    found, expected = (
        edgefuse.load(edgefuse.fit(PLAIN, rows)).decide_batch(rows).probabilities
        for rows in (tmp_path, {"x": x, "label": labels})
    )
    np.testing.assert_array_equal(found, expected)


def test_a_file_in_several_subfolders_has_several_labels(tmp_path):
    files = {"cat/a.npy": [1, 1], "dog/copy.npy": [1, 1], "dog/b.npy": [0, 1], "none/c.npy": [0, 0]}
    save(tmp_path, files | {"cat;dog/d.npy": [2, 2], "unsorted.npy": [3, 3]})
    data = read_data(tmp_path, load_config(PLAIN | {"multi_label": True})[0])
    assert data.columns["x"][:, 0].tolist() == [1, 2, 0, 0, 3]
    np.testing.assert_array_equal(data.labels, [[1, 1], [1, 1], [0, 1], [0, 0], [np.nan] * 2])


def test_a_gallery(tmp_path):
    save(tmp_path, {"cat/a.npy": [1, 0, 0], "dog/a.npy": [0, 1, 0], "dog/b.npy": [0, 0, 1]})
    config = PLAIN | {"signals": {"x": {"kind": "embedding", "gallery": f"{tmp_path}/"}}}
    runtime = edgefuse.load(edgefuse.fit(config))
    assert [runtime.decide({"x": x}).label for x in np.eye(3)] == ["cat", "dog", "dog"]


@pytest.mark.parametrize(
    ("files", "signals", "message"),
    [
        ({"cat/a.npy": [1, 0], "dgo/b.npy": [0, 1]}, {}, "file dgo/b.npy.*Did you mean 'dog'"),
        ({"cat/a.npy": [1, 0], "dog/b.npy": [0, 1, 2]}, {}, "file dog/b.npy.*found 3"),
        ({"cat/a.txt": [1, 0]}, {}, "holds no pictures"),
        ({"cat/a.npy": [1, 0]}, {"y": "logits"}, "only one reading"),
    ],
)
def test_errors_name_the_file(tmp_path, files, signals, message):
    with pytest.raises(edgefuse.DataError, match=message):
        edgefuse.fit(PLAIN | {"signals": PLAIN["signals"] | signals}, save(tmp_path, files))


def test_pictures_are_enrolled_and_decided_on_as_they_are(tmp_path):
    for name, colour in {
        "people/a/1": "red",
        "people/b/1": "lime",
        "c": "blue",
        "d": "navy",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (20, 20), colour).save(tmp_path / f"{name}.PNG")
    signal = {"kind": "embedding", "model": mean_colour(tmp_path / "m.onnx")}
    config = {"classes": ["a", "b"], "signals": {"x": signal | {"gallery": tmp_path / "people"}}}
    old, new = edgefuse.fit(config).save(tmp_path / "old.efz"), tmp_path / "new.efz"
    cli("enroll", old, "c", tmp_path / "c.PNG", tmp_path / "d.PNG", "-o", new)
    assert list(edgefuse.load(new).decide_batch(tmp_path / "d.PNG").labels) == ["c"]
