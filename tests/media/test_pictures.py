"""A picture is the same input in every form, and one past the limits is refused."""

import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
from PIL import Image

import edgefuse
from edgefuse.media import Picture
from tests.helpers import FUZZ_ROUNDS, mutated, one_signal
from tests.media.makers import encoded, frame_with, mean_colour, refused, watcher

ORANGE = np.full((30, 50, 3), [200, 100, 0], np.uint8)


@pytest.fixture
def colour(tmp_path):
    return mean_colour(tmp_path / "m.onnx")


@pytest.mark.parametrize(("order", "expected"), [("rgb", [200, 100, 0]), ("bgr", [0, 100, 200])])
def test_every_form_gives_the_same_input(colour, tmp_path, order, expected):
    (path := tmp_path / "a.png").write_bytes(encoded(ORANGE))
    image, output = Image.fromarray(ORANGE), watcher(colour, input={"channels": order})
    forms = [path, str(path), path.read_bytes(), image, image.quantize(), ORANGE, ORANGE[:8, :8]]
    forms += [ORANGE.transpose(2, 0, 1), ORANGE.tolist(), ORANGE.astype(np.uint16) * 257]
    forms += [ORANGE[..., ::-1].copy()[..., ::-1], image.convert("RGBA")]
    for form in forms:
        assert output(form).tolist() == expected
    assert output.runtime.decide_batch({"x": forms}).outputs.values[0].tolist() == [expected] * 12
    large = encoded(image.resize((1920, 1080)), "JPEG")
    np.testing.assert_allclose(output(large), expected, atol=2)


def test_a_photo_is_turned_upright(colour):
    exif = Image.Exif()
    exif[0x0112] = 6  # stored on its side
    stripe = np.zeros((40, 80, 3), np.uint8)
    stripe[:, 20:60] = 255
    output = watcher(colour, input={"resize": "letterbox", "fill": 0})
    upright = output(np.rot90(stripe, -1))
    np.testing.assert_allclose(output(encoded(stripe, "JPEG", exif=exif)), upright, atol=2)
    for form in ("JPEG", "PNG", "TIFF", "WEBP"):  # boxes are scaled by the size
        picture = Picture(encoded(stripe, form, exif=exif))
        assert picture.size == picture.pixels.shape[:2] == (80, 40)


@pytest.mark.parametrize(("resize", "red"), [("stretch", 64), ("crop", 0), ("letterbox", 101.5)])
def test_ways_to_resize(colour, resize, red):
    wide = np.zeros((16, 64, 3), np.uint8)
    wide[:, :16] = 255
    assert watcher(colour, input={"resize": resize})(wide)[0] == pytest.approx(red, abs=0.3)


def test_transparency_is_laid_on_white(colour):
    clear, output = np.dstack([ORANGE, np.zeros((30, 50), np.uint8)]), watcher(colour)
    palette = encoded(Image.new("P", (9, 9)), transparency=0)
    for form in (clear, encoded(clear), Image.new("LA", (8, 8)), palette):
        assert output(form).tolist() == [255] * 3


def test_16_bits_are_the_same_picture_but_depths_keep_their_values(tmp_path):
    grey, deep = np.full((9, 9), 100, np.uint8), np.full((9, 9), 25700, np.uint16)
    model = mean_colour(tmp_path / "m.onnx", (1, 1, 8, 8))
    for fitted_on, expected in ((grey, 100), (deep, 25700)):
        data = {"x": [encoded(fitted_on + k) for k in range(4)], "label": list("abab")}
        output = watcher(model, "ab", data=data)
        assert output(encoded(deep))[1] == output(encoded(grey))[1] == expected
    assert watcher(model, "ab")(encoded(deep))[1] == 25700


def test_a_mean_written_for_pixels_up_to_one_is_scaled_as_meant(colour):
    mean, std = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
    output = watcher(colour, input={"mean": mean, "std": std})
    small = ORANGE[:8, :8]
    for form in (encoded(ORANGE), ORANGE, small, small / 255, ORANGE / 255):
        np.testing.assert_allclose(output(form), (ORANGE[0, 0] / 255 - mean) / std, atol=1e-5)


def test_range_and_missing_value_apply_to_files(colour, tmp_path):
    output = watcher(colour, range=[0, 220], missing_value=0)
    for pixels, reason in ((frame_with(255), "out of range"), (frame_with(0), "absent")):
        np.save(array := tmp_path / "a.npy", pixels)
        forms = [pixels, encoded(pixels), Image.fromarray(pixels), array]
        assert [output(form) for form in forms] == [reason] * 4
        assert output.runtime.decide_batch({"x": forms}).missing["x"].tolist() == [reason] * 4


def test_update_keeps_the_picture_as_it_was_given(colour, tmp_path):
    runtime, path, image = watcher(colour).runtime, tmp_path / "a.png", Image.fromarray(ORANGE)
    path.write_bytes(buffer := bytearray(encoded(ORANGE)))
    spoilers = [(path, lambda: path.write_bytes(encoded(ORANGE * 0))), (buffer, buffer.clear)]
    for reading, spoil in [*spoilers, (image, lambda: image.paste(0, (0, 0, 50, 30)))]:
        runtime.update("x", reading)
        spoil()
        with refused("ReadingError", "not a picture"):
            runtime.update("x", b"something else")
        assert runtime.decide().outputs["x"].tolist() == [200, 100, 0]


@pytest.mark.parametrize("side", [9000, 100_000])
def test_a_huge_picture_is_refused_from_its_header(colour, side):
    data = bytearray(encoded(ORANGE))
    data[16:24] = struct.pack(">II", side, side)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    with refused("ReadingError", "over the limit of 67,108,864 pixels"):
        watcher(colour)(bytes(data))


@pytest.mark.parametrize("form", ["PNG", "JPEG", "TIFF"])
def test_a_damaged_picture_is_read_or_refused(colour, form):
    output, rng, whole = watcher(colour), np.random.default_rng(0), encoded(ORANGE, form)
    for _ in range(FUZZ_ROUNDS // 3):
        try:
            found = output(mutated(whole, rng))
        except edgefuse.ReadingError:
            continue
        assert not str(found).startswith("error")


def test_arrays_of_the_models_shape_need_no_media_library(colour, tmp_path):
    config = one_signal("logits", "abc", model=colour, input={"channels": "bgr", "mean": 0.5})
    script = f"""
import sys, numpy, edgefuse
sys.modules.update(dict.fromkeys(["PIL", "cv2", "soundfile", "soxr"]))
runtime = edgefuse.load({str(edgefuse.fit(config).save(tmp_path / "a.efz"))!r})
assert not runtime.decide({{"x": numpy.ones((8, 8, 3), "u1")}}).missing
print(runtime.decide({{"x": numpy.ones((9, 8, 3), "u1")}}).missing)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "'media" in done.stdout, done.stderr
