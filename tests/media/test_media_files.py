"""Cells that name .npy, image and WAV files."""

import tracemalloc
import wave

import numpy as np
import pytest
from PIL import Image

import edgefuse
from tests.helpers import one_signal, runtime_of
from tests.media.makers import mean_colour
from tests.model_makers import onnx_dense


def outputs_of(folder, names, classes, **keys):
    (folder / "rows.csv").write_text("x,label\n" + "".join(f"{name},a\n" for name in names))
    with runtime_of(one_signal("logits", classes, **keys)) as runtime:
        return runtime.decide_batch(folder / "rows.csv").outputs.values[0]


@pytest.mark.parametrize("shape", [[1, 3, 8, 8], [1, 8, 8, 3]])
@pytest.mark.parametrize(("order", "expected"), [("rgb", [1, 0, -1]), ("bgr", [-1, 0, 1])])
def test_size_layout_and_channels_follow_the_model(tmp_path, shape, order, expected):
    Image.new("RGB", (50, 20), (200, 100, 0)).save(tmp_path / "a.png")
    model, scaling = mean_colour(tmp_path / "m.onnx", shape), {"mean": 100, "std": 100}
    found = outputs_of(
        tmp_path, ["a.png", ""], "abc", model=model, input=scaling | {"channels": order}
    )
    np.testing.assert_allclose(found, [expected, [np.nan] * 3], atol=1e-6)


def test_wav_and_npy(tmp_path):
    with wave.open(str(tmp_path / "a.wav"), "wb") as sound:
        sound.setparams((1, 2, 16000, 0, "NONE", ""))
        sound.writeframes(np.array([16384, -8192], "<i2").tobytes())
    np.save(tmp_path / "b.npy", np.array([3.0, 4.0], ">f8"))
    model = onnx_dense(tmp_path / "m.onnx", np.eye(2))
    found = outputs_of(tmp_path, ["a.wav", "b.npy"], "ab", model=model)
    assert found.tolist() == [[0.5, -0.25], [3, 4]]
    with pytest.raises(edgefuse.DataError, match=r"line 3, column 'x'.*no such file"):
        outputs_of(tmp_path, ["a.wav", "gone.wav"], "ab", model=model)


def test_images_stream_through_the_model(tmp_path):
    Image.new("RGB", (256, 256)).save(tmp_path / "a.png")
    model = mean_colour(tmp_path / "m.onnx", [1, 3, 256, 256])
    outputs_of(tmp_path, ["a.png"], "abc", model=model)
    tracemalloc.start()
    found = outputs_of(tmp_path, ["a.png"] * 300, "abc", model=model)  # 236 MB as float32
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found.shape == (300, 3) and peak_bytes < 30e6
