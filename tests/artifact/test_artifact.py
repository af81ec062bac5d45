import json
import shutil
import tracemalloc
import zipfile

import numpy as np
import pytest

import edgefuse
from tests.helpers import FUZZ_ROUNDS, problem, row_of, softmax
from tests.model_makers import onnx_dense

CONFIG, DATA = problem(300, 2)


def with_model(folder):
    folder.mkdir(exist_ok=True)
    model = onnx_dense(folder / "m.onnx", np.eye(4), external=True)
    return CONFIG | {
        "signals": {"s0": {"kind": "logits", "model": model}, "s1": {"kind": "logits"}}
    }


def rewritten(path, change):
    """Return a copy of an artifact whose manifest `change` has edited, with valid checksums."""
    with zipfile.ZipFile(path) as source, zipfile.ZipFile(path.with_suffix(".new"), "w") as copy:
        for name in source.namelist():
            content = source.read(name)
            if name == "manifest.json":
                change(manifest := json.loads(content))
                content = json.dumps(manifest)
            copy.writestr(name, content)
    return path.with_suffix(".new")


def test_the_same_inputs_give_the_same_bytes_wherever_they_are(tmp_path):
    one, other = (
        edgefuse.fit(with_model(tmp_path / n), DATA).save(tmp_path / n / "a.efz")
        for n in ("one", "other")
    )
    assert one.read_bytes() == other.read_bytes()
    assert str(tmp_path).encode() not in zipfile.ZipFile(one).read("manifest.json")


def test_a_folder_can_be_moved_and_embedded_models_need_none(tmp_path):
    artifact = edgefuse.fit(with_model(tmp_path / "old"), DATA)
    expected = edgefuse.load(artifact).decide(row_of(DATA, 0)).confidence
    artifact.save(tmp_path / "old/a.efz")
    artifact.save(tmp_path / "whole.efz", embed_models=True)
    shutil.move(tmp_path / "old", tmp_path / "new")
    for name in ("new/a.efz", "whole.efz"):
        assert edgefuse.load(tmp_path / name).decide(row_of(DATA, 0)).confidence == expected


def test_a_changed_or_absent_model_is_refused(tmp_path):
    path = edgefuse.fit(with_model(tmp_path), DATA).save(tmp_path / "a.efz")
    (tmp_path / "m.onnx.data").write_bytes(bytes(80))
    with pytest.raises(edgefuse.ArtifactError, match=r"m\.onnx\.data has changed.*Fit again"):
        edgefuse.load(path)
    (tmp_path / "m.onnx").unlink()
    with pytest.raises(edgefuse.ArtifactError, match="--embed-models"):
        edgefuse.load(path)


def test_a_newer_format_is_refused(tmp_path):
    path = rewritten(edgefuse.fit(CONFIG).save(tmp_path / "a.efz"), lambda m: m.update(version=99))
    with pytest.raises(edgefuse.ArtifactError, match="Upgrade edgefuse"):
        edgefuse.load(path)


@pytest.mark.parametrize(
    "place",
    [
        {"use": "./lib.so"},
        {"use": "qnn", "options": {"backend_path": "lib.so"}},
        {"use": "tensorrt", "options": {"trt_engine_cache_path": "out"}},
        {"use": "cpu", "model": "other.onnx"},
    ],
)
def test_an_artifact_cannot_name_a_library_or_a_file_to_write(tmp_path, place):
    path = edgefuse.fit(with_model(tmp_path)).save(tmp_path / "a.efz")
    with pytest.raises(edgefuse.EdgefuseError, match=r"back end|does not fit"):
        edgefuse.load(rewritten(path, lambda m: m["config"]["signals"]["s0"].update(place=[place])))


@pytest.fixture(scope="module")
def varied(tmp_path_factory):
    """An artifact that uses most of the format."""
    folder = tmp_path_factory.mktemp("varied")
    np.savez(folder / "gallery.npz", example=np.eye(4), label=np.arange(4))
    signals = {
        "s0": {"kind": "embedding", "gallery": folder / "gallery.npz"},
        "s1": {"kind": "probabilities", "calibrator": "isotonic"},
        "room": {"kind": "category"},
        "past": {"kind": "history"},
    }
    data = DATA | {"s1": softmax(DATA["s1"]), "room": DATA["label"] % 2, "time": np.arange(300.0)}
    config = CONFIG | {
        "signals": signals,
        "fusion": {"early_exit": 0.02},
        "decision": {"max_error": 0.2, "max_miss": {"c0": 0.2}},
    }
    return edgefuse.fit(config, data).save(folder / "a.efz"), {
        name: x[:20] for name, x in data.items()
    }


def test_any_cut_or_flipped_bit_is_refused_or_changes_nothing(varied, tmp_path):
    content, expected = varied[0].read_bytes(), edgefuse.Artifact.read(varied[0]).id
    rng, n_refused = np.random.default_rng(0), 0
    for i in range(3 * FUZZ_ROUNDS):
        damaged, at = bytearray(content), int(rng.integers(len(content)))
        damaged[at] ^= 1 << int(rng.integers(8))
        (tmp_path / "a.efz").write_bytes(damaged if i % 3 else content[:at])
        try:
            assert edgefuse.Artifact.read(tmp_path / "a.efz").id == expected
        except edgefuse.ArtifactError:
            n_refused += 1
    assert n_refused > 2.5 * FUZZ_ROUNDS


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_manifest_with_any_value_changed_is_refused_or_decides(varied):
    rng, n_refused = np.random.default_rng(0), 0
    values = [None, -1, 0, 1, 3, 10**9, 1e300, "", "x", "<i4", [], [1], {}, True]

    def change(node):
        key = rng.choice(list(node)) if isinstance(node, dict) else rng.integers(len(node))
        if isinstance(node[key], dict | list) and node[key] and rng.random() < 0.9:
            change(node[key])
        else:
            node[key] = values[rng.integers(len(values))]

    for _ in range(2 * FUZZ_ROUNDS):
        try:
            runtime = edgefuse.load(rewritten(varied[0], change))
            runtime.decide(row_of(varied[1], 0)).contributions  # noqa: B018
            assert len(json.loads(json.dumps([*runtime.decide_batch(varied[1]).records()]))) == 20
        except edgefuse.EdgefuseError:
            n_refused += 1
    assert n_refused > FUZZ_ROUNDS


def test_an_embedded_model_is_held_in_memory_no_more_than_one_beside_it(tmp_path):
    n_bytes = 16 << 20
    model = onnx_dense(tmp_path / "m.onnx", np.ones((n_bytes // 16, 4)))
    artifact = edgefuse.fit({**CONFIG, "signals": {"s0": {"kind": "logits", "model": model}}})
    tracemalloc.start()
    try:
        path = artifact.save(tmp_path / "a.efz", embed_models=True)
        read = edgefuse.Artifact.read(path)
        read.save(path)  # over the very file that its model is read from
        assert tracemalloc.get_traced_memory()[1] < n_bytes / 2
        (record,) = read.models.values()
        assert len(record.source().read()) > n_bytes
        kept, most = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert kept < n_bytes / 4 and most < 1.5 * n_bytes


def test_a_damaged_embedded_model_is_refused(tmp_path):
    path = edgefuse.fit(with_model(tmp_path)).save(tmp_path / "a.efz", embed_models=True)
    weights = (tmp_path / "m.onnx.data").read_bytes()
    path.write_bytes(path.read_bytes().replace(weights, bytes(len(weights))))
    with pytest.raises(edgefuse.ArtifactError, match=r"a\.efz is damaged"):
        edgefuse.load(path)
