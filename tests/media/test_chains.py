"""A crop's detector and the model after it, and models that several signals share."""

import numpy as np
import pytest
from PIL import Image

import edgefuse
from edgefuse.media import picture
from tests.helpers import runtime_of
from tests.media.makers import (
    BLUE,
    GREEN,
    RED,
    counted,
    encoded,
    frame_with,
    mean_colour,
    quadrant_detector,
    refused,
)

COLOURS = {"red": RED, "green": GREEN, "blue": BLUE}
EMPTY = frame_with(0)


@pytest.fixture
def chain(tmp_path):
    return {
        "model": mean_colour(tmp_path / "colour.onnx"),
        "kind": "logits",
        "reads": "frame",
        "input": {"std": 51},
        "crop": {"model": quadrant_detector(tmp_path / "finder.onnx")},
    }


def config_of(**signals):
    return {"classes": list(COLOURS), "signals": signals}


def finder_of(chain, **keys):
    model, names = chain["crop"]["model"], {"red": ["face"]}
    return {"model": model, "kind": "detections", "reads": "frame", "map": names, **keys}


def rows(n_rows=90):
    rng, names = np.random.default_rng(0), list(COLOURS) * (n_rows // 3)
    shades = [abs(COLOURS[name] - rng.uniform(5, 30, 3)) for name in names]
    return {"frame": [frame_with(x, rng.integers(4), (32, 32)) for x in shades], "label": names}


def test_the_later_model_sees_the_best_box_and_is_spared_without_one(chain):
    runtime = runtime_of(config_of(thing=chain))
    runs, decision = counted(runtime), runtime.decide({"frame": frame_with(GREEN)})
    assert decision.outputs["thing"].tolist() == [0, 5, 0]
    assert decision.boxes == {"thing": [{"label": "face", "score": 1, "box": [100, 60, 200, 120]}]}
    nothing = runtime.decide({"frame": EMPTY})
    assert (nothing.action, nothing.missing) == ("abstain", {"thing": "nothing detected"})
    assert runs == ["thing.crop", "thing", "thing.crop"]
    batch = runtime.decide_batch({"frame": [frame_with(GREEN), EMPTY, None]})
    assert batch.missing["thing"].tolist() == [None, "nothing detected", "absent"]
    assert batch.boxes == [decision.boxes, nothing.boxes, {}]


def test_pad_and_label(chain):
    chain["crop"] |= {"pad": 1, "label": "Face"}
    found = runtime_of(config_of(thing=chain)).decide({"frame": frame_with(RED)}).outputs
    assert found["thing"] == pytest.approx([5 / 4, 0, 0])
    chain["crop"]["label"] = "fase"
    with refused("ConfigError", "crop.label: the model has no label 'fase'. Did you mean 'face'"):
        edgefuse.fit(config_of(thing=chain))


def test_a_shared_model_runs_once_and_a_frame_is_decoded_once(chain, monkeypatch):
    whole = {key: chain[key] for key in ("model", "kind", "reads")}
    finder = finder_of(chain, timeout_ms=60_000)
    runtime = runtime_of(config_of(a=chain, b=chain | {"input": {}}, finder=finder, c=whole))
    runs, decode, decoded = counted(runtime), picture.open_image, []
    monkeypatch.setattr(picture, "open_image", lambda *x: decoded.append(1) or decode(*x))
    frame = encoded(frame_with(BLUE))
    runtime.update("frame", frame)
    answers = runtime.decide(), runtime.decide(), runtime.decide({"frame": frame})
    assert not any(decision.missing for decision in answers)
    runtime.decide_batch({"frame": [frame]})
    assert (sorted(runs), len(decoded)) == (sorted(["finder", "a", "b", "c"] * 3), 3)
    runtime.update("frame", EMPTY)
    assert runtime.decide().missing == {"a": "nothing detected", "b": "nothing detected"}


def test_each_model_has_its_own_place_and_timeout(chain, tmp_path):
    chain["crop"] |= {"timeout_ms": 1e-6, "place": ["npu", "cpu"]}
    path = edgefuse.fit(config_of(thing=chain)).save(tmp_path / "a.efz", embed_models=True)
    chain["crop"]["model"].unlink()
    with edgefuse.load(path) as runtime:
        assert {n: bool(p.rejected) for n, p in runtime.placements.items()} == {
            "thing.crop": True,
            "thing": False,
        }
        runs = counted(runtime)
        assert runtime.decide({"frame": frame_with(RED)}).missing == {"thing": "timeout"}
        assert "thing" not in runs
    assert not edgefuse.load(path, place={"thing.crop": "cpu"}).placements["thing.crop"].rejected


def test_early_exit_counts_a_shared_model_once(chain):
    view = {key: chain[key] for key in ("model", "kind", "reads", "input")} | {"cost": {"ms": 4}}
    config = config_of(dear=chain | {"cost": {"ms": 6}}, a=view, b=view | {"kind": "scores"})
    config["signals"]["dear"]["crop"]["cost"] = {"ms": 10}
    artifact = edgefuse.fit(config | {"fusion": {"early_exit": 0.05}}, rows())
    assert artifact.report.chosen["early exit"].startswith("a + b > dear; 20% of the time")
    runs = counted(runtime := edgefuse.load(artifact, watch=False))
    assert runtime.decide({"frame": rows()["frame"][0]}).missing == {"dear": "skipped"}
    assert runs == ["a"]


def test_a_gallery_is_cropped_as_frames_are(chain, tmp_path):
    for name, colour in COLOURS.items():
        (tmp_path / "people" / name).mkdir(parents=True)
        for i, frame in enumerate((EMPTY, frame_with(colour, 1))):
            Image.fromarray(frame).save(tmp_path / "people" / name / f"{i}.png")
    config = config_of(face=chain | {"kind": "embedding", "gallery": tmp_path / "people"})
    artifact = edgefuse.fit(config, rows())
    gallery = artifact.galleries["face"]
    np.testing.assert_allclose(gallery.vectors, np.eye(3)[gallery.classes], atol=1e-3)
    grown = edgefuse.enroll(artifact, "yellow", {"frame": [frame_with((255, 255, 0)), EMPTY]})
    assert edgefuse.load(grown).decide({"frame": frame_with((250, 255, 12), 0)}).label == "yellow"
    (tmp_path / "people/blue/1.png").unlink()
    with refused("DataError", "finds nothing in any example of 'blue'"):
        edgefuse.fit(config)


def test_a_chain_is_evaluated_and_profiled(chain):
    artifact = edgefuse.fit(config_of(thing=chain), rows())
    assert edgefuse.evaluate(artifact, rows(30)).to_dict()
    assert list(edgefuse.profile(artifact, seconds=0.1).signals) == ["thing.crop", "thing"]


def test_fit_warns_of_a_gallery_picture_left_out_or_under_two_names(chain, tmp_path):
    files = {"red/a": RED, "red/nobody": 0, "green/a": GREEN, "blue/a": GREEN}
    for name, colour in files.items():
        (tmp_path / "people" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / f"people/{name}.png").write_bytes(encoded(frame_with(colour)))
    face = chain | {"kind": "embedding", "gallery": tmp_path / "people"}
    with pytest.warns(edgefuse.FitWarning) as caught:
        edgefuse.fit(config_of(face=face))
    left_out, same = (str(warning.message) for warning in caught)
    assert "nobody.png" in left_out and "'blue' and 'green' have an example" in same


def test_a_crops_back_end_is_checked_with_the_config():
    crop = {"model": "detector.onnx", "place": "tpu"}
    signal = {"kind": "logits", "model": "m.onnx", "crop": crop}
    with refused("ConfigError", "signals.x.crop.place: unknown back end 'tpu'"):
        edgefuse.fit({"classes": ["a", "b"], "signals": {"x": signal}})
