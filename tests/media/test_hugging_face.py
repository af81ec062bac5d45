"""An exported Hugging Face classifier gets the pixels and labels that transformers gives it."""

import json
import tracemalloc

import numpy as np
import pytest
from PIL import Image

from edgefuse.cli.starter import write_starter
from tests.helpers import runtime_of
from tests.media.makers import encoded, refused, watcher
from tests.model_makers import onnx_graph

MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
SCALING = {"do_normalize": True, "image_mean": MEAN, "image_std": STD}
LABELS = {"0": "tench, Tinca tinca", "1": "crane", "2": "tabby, tabby cat"}
WEIGHTS = np.random.default_rng(0).normal(size=(3 * 28 * 28, 3)).astype(np.float32) / 10
CONVNEXT = {"feature_extractor_type": "ConvNextFeatureExtractor", "crop_pct": 0.875, "resample": 3}
CROP = {"do_center_crop": True, "crop_size": 28}
# The file's keys; then the shortest side or the square that is resized to, and Pillow's filter.
PROCESSORS = {
    "ResNet": (CONVNEXT | {"size": 28}, 32, 3),
    "ResNet, saved lately": (CONVNEXT | {"size": {"shortest_edge": 28}}, 32, 3),
    "ViT": ({"size": 28}, (28, 28), 2),
    "MobileNet": (CROP | {"size": {"shortest_edge": 36}, "resample": 2}, 36, 2),
    "DeiT": (CROP | {"feature_extractor_type": "DeiTFeatureExtractor", "size": 32}, (32, 32), 3),
}


def exported(folder, settings, subfolder="", name="pixel_values", labels=LABELS):
    """Every pixel counts in its output, and all four of its axes are open."""
    (folder / subfolder).mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps({"id2label": labels, "model_type": "vit"}))
    (folder / "preprocessor_config.json").write_text(json.dumps(SCALING | settings))
    nodes = [("Flatten", [name], ["flat"]), ("MatMul", ["flat", "w"], ["logits"])]
    forms = {name: ["batch", "channels", "height", "width"]}, {"logits": ["batch", 3]}
    return onnx_graph(folder / subfolder / "model.onnx", nodes, *forms, {"w": WEIGHTS})


def as_transformers(image, size, method):
    if isinstance(size, int):
        size = tuple(size * side // min(image.size) for side in image.size)
    left, top = ((side - 28) // 2 for side in size)
    pixels = np.asarray(image.resize(size, method))[top : top + 28, left : left + 28]
    return ((pixels / 255 - MEAN) / STD).transpose(2, 0, 1).ravel() @ WEIGHTS


@pytest.mark.parametrize("subfolder", ["", "onnx"])
@pytest.mark.parametrize("processor", PROCESSORS)
def test_it_works_as_exported(tmp_path, processor, subfolder):
    settings, size, method = PROCESSORS[processor]
    model = exported(tmp_path, settings, subfolder)
    runtime = runtime_of(write_starter(tmp_path / "project", [model]))
    assert runtime.classes == tuple(LABELS.values())
    rng = np.random.default_rng(0)
    for shape in ((150, 211), (190, 133), (20, 25)):
        jpeg = tmp_path / "a.jpg"
        jpeg.write_bytes(encoded(rng.integers(256, size=(*shape, 3), dtype=np.uint8), "JPEG"))
        image = Image.open(jpeg)
        for reading in (jpeg, image, np.asarray(image)):
            found = runtime.decide({"model": reading}).outputs["model"]
            np.testing.assert_allclose(found, as_transformers(image, size, method), atol=1e-3)


def test_what_the_config_says_wins(tmp_path):
    model = exported(tmp_path, PROCESSORS["ResNet"][0])
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(50, 90, 3), dtype="u1"))
    output = watcher(model, list(LABELS.values()), input={"resize": "stretch", "resample": "box"})
    np.testing.assert_allclose(output(image), as_transformers(image, (28, 28), 4), atol=1e-3)


def test_another_models_files_are_left_alone(tmp_path):
    model = exported(tmp_path, {"size": 28}, name="x", labels={"0": "cat", "1": "dog"})
    keys = {"layout": "nchw", "size": [28, 28]}
    spec = watcher(model, input=keys).runtime.artifact.config.signals["x"]
    assert spec.input.pixel_std is spec.input.resample is spec.labels is None


UNUSABLE = {
    "size in words": {"size": "big"},
    "negative size": {"size": -5},
    "tiny crop": CROP | {"size": 10**6},
    "std of 0": {"size": 28, "image_std": [0, 0, 0]},
    "too many means": {"size": 28, "image_mean": [0.5] * 1000},
    "scale of NaN": {"size": 28, "rescale_factor": np.nan},
    "tiny scale": {"size": 28, "rescale_factor": 1e-300},
    "over the limit": {"size": 28, "notes": "a" * (8 << 20)},
}


@pytest.mark.parametrize("settings", UNUSABLE.values(), ids=UNUSABLE)
def test_a_file_that_cannot_be_followed_is_named(tmp_path, settings):
    with refused("ModelError", "preprocessor_config.json"):
        watcher(exported(tmp_path, settings))


def test_a_size_that_no_file_gives_is_asked_for_in_little_memory(tmp_path):
    model = exported(tmp_path, {})
    tracemalloc.start()
    try:
        with refused("ModelError", "input: {size"):
            watcher(model)
        assert tracemalloc.get_traced_memory()[1] < 100 << 20
    finally:
        tracemalloc.stop()


def test_a_sliver_of_a_picture_is_refused_before_it_is_enlarged(tmp_path):
    output = watcher(exported(tmp_path, PROCESSORS["ResNet"][0]))
    with refused("ReadingError", "too long and thin"):
        output(np.zeros((1, 100_000, 3), np.uint8))
