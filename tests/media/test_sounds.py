"""A sound is the same input in every form, at any rate and length, whole or in chunks."""

import io
import struct
from functools import partial

import numpy as np
import pytest
import soundfile

import edgefuse
from edgefuse import Sound
from edgefuse.runtime.latest import Latest
from tests.helpers import FUZZ_ROUNDS, mutated
from tests.media.makers import counted, loudness, refused, watcher, with_properties
from tests.model_makers import onnx_graph

RATE = {"sample_rate_hz": 16000}


def tone(seconds=0.5, rate_hz=16000, height=0.5):
    steps = np.arange(round(seconds * rate_hz))
    return (height * np.sin(2 * np.pi * 500 * steps / rate_hz)).astype(np.float32)


def saved(samples, rate_hz=16000, form="WAV", subtype=None):
    file = io.BytesIO()
    soundfile.write(file, samples, rate_hz, subtype, format=form)
    return file.getvalue()


@pytest.fixture
def model(tmp_path):
    return loudness(tmp_path / "m.onnx")


def test_every_form_gives_the_same_input(model):
    output = watcher(with_properties(model, sample_rate=16000), "ab")
    pcm = (tone() * 32768).astype(np.int16)
    forms = [tone(), pcm, pcm[:1600], pcm.tolist(), np.stack([tone()] * 2, 1), tone(0.1)]
    forms += [saved(tone(), subtype=kind) for kind in ("PCM_16", "PCM_24", "PCM_U8", "FLOAT")]
    forms += [saved(tone(), form=form) for form in ("FLAC", "OGG", "MP3")]
    forms += [saved(tone(rate_hz=48000), 48000), Sound(tone(rate_hz=44100), 44100)]
    alone = [output(form) for form in forms]
    np.testing.assert_allclose(alone, [[0.5, 0.125]] * len(forms), rtol=0.1)
    np.testing.assert_allclose(output.runtime.decide_batch({"x": forms}).outputs.values[0], alone)


def test_a_sound_with_a_rate_is_refused_until_the_models_is_known(model):
    data = {"x": [saved(tone(height=h)) for h in (0.1, 0.5, 0.2, 0.6)], "label": list("abab")}
    with refused("ReadingError", "sample rate is not known.*sample_rate_hz"):
        watcher(model, "ab", data=data)  # the files' rate says nothing of the model's
    for keys in ({}, {"window": {"pool": "max"}}):
        runtime = watcher(model, "ab", **keys).runtime
        for reading in (saved(tone()), Sound(tone(), 16000)):
            for give in (lambda x, r=runtime: r.decide({"x": x}), partial(runtime.update, "x")):
                with refused("ReadingError", "sample rate is not known"):
                    give(reading)
    output = watcher(model, "ab", data=data, input=RATE)
    np.testing.assert_allclose(output(saved(tone(0.05, 48000), 48000))[1], 0.125 / 2, rtol=0.02)


def test_int16_is_scaled_with_no_rate_known_unless_the_fit_rows_were_counts(model):
    floats = np.array([tone(0.1, height=h) for h in (0.1, 0.5, 0.2, 0.6)])
    pcm = np.int16(floats * 32768)
    for rows, peak in ((None, 0.5), (floats, 0.5), (pcm, 16384)):
        data = None if rows is None else {"x": rows, "label": list("abab")}
        output = watcher(model, "ab", data=data, input={"needs_rate": False})
        assert output(pcm[1])[0] == output(saved(pcm[1]))[0] == peak


def test_windows_cover_every_sample_and_are_pooled(model):
    output = watcher(model, "ab", input=RATE, window={"pool": "max"})
    for length, at in ((1, 0), (1601, 1600), (5000, 0), (5000, 2400), (5000, 4999)):
        assert output(np.float32(np.arange(length) == at) / 2)[0] == 0.5
    half = np.r_[tone(0.1), tone(0.1) * 0]
    assert watcher(model, "ab", input=RATE, window={"hop_s": 0.1})(half)[0] == pytest.approx(0.25)
    assert output(np.zeros(0, np.float32)) == "absent"


def test_a_model_that_scores_each_frame_is_pooled(tmp_path):
    output = watcher(loudness(tmp_path / "m.onnx", per_frame=True), "ab")
    assert output(np.r_[tone(0.025), tone(0.075) * 0])[0] == pytest.approx(0.5 / 4)


@pytest.mark.parametrize("chunk", [160, 1600, 2500])
@pytest.mark.parametrize("every", [1, 7])
def test_update_loses_no_chunk(model, chunk, every):
    runtime = watcher(model, "ab", input=RATE, window={"pool": "max"}).runtime
    buffer, peaks = np.zeros(chunk, np.int16), []
    for i in range(35):
        buffer[:] = 0
        buffer[-1] = 16384 * (i == 8)
        runtime.update("x", buffer)
        if i % every == every - 1:
            peaks.append(runtime.decide().outputs["x"][0])
    assert (peaks[0], max(peaks), peaks[-1]) == (0, 0.5, 0)


def test_chunks_make_the_same_sound_as_a_whole_and_old_ones_expire(model):
    output, now = watcher(model, "ab", input=RATE, max_age_s=5), [0.0]
    runtime, sound = output.runtime, tone(rate_hz=48000) * np.linspace(0, 1, 24000, dtype="f4")
    latest = Latest(runtime.artifact.config, runtime.signals, lambda: now[0])
    latest.update("x", tone(height=1))
    now[0] = 6
    for part in np.array_split(sound, 13):
        latest.update("x", Sound(part, 48000))
    np.testing.assert_allclose(
        runtime.decide_latest(latest).outputs["x"], output(Sound(sound, 48000))
    )


def test_range_applies_to_samples_in_any_form(model):
    for bounds in ([-0.4, 0.4], [-13000, 13000]):
        output = watcher(model, "ab", input=RATE, range=bounds)
        for height, is_refused in ((0.3, False), (0.5, True)):
            for form in (saved(tone(height=height)), np.int16(tone(height=height) * 32768)):
                assert (str(output(form)) == "out of range") == is_refused


def test_a_sound_past_the_limits_is_refused_before_it_is_made(model):
    output, claim = watcher(model, "ab", input=RATE), bytearray(saved(tone(), form="FLAC"))
    channels = np.random.default_rng(0).uniform(-1, 1, (2000, 64))  # too long only together
    claim[22:26] = struct.pack(">I", 1 << 31)
    for reading in (bytes(claim), Sound(tone(5), 1), Sound(channels, 16)):
        with refused("ReadingError", "over the limit of 67,108,864 samples"):
            output(reading)


@pytest.mark.parametrize("form", ["WAV", "FLAC", "OGG"])
def test_a_damaged_sound_is_read_or_refused(model, form):
    output, rng = watcher(model, "ab", input=RATE), np.random.default_rng(0)
    whole = saved(tone(0.01), form=form)
    for _ in range(FUZZ_ROUNDS // 3):
        try:
            found = output(mutated(whole, rng))
        except edgefuse.ReadingError:
            continue
        assert not str(found).startswith("error")


def test_with_several_labels_a_brief_sound_counts_in_a_long_recording(model):
    bark = np.r_[tone(2) * 0, tone(0.2), tone(2) * 0]

    def heard(**keys):
        signal = {"model": model, "kind": "scores", "input": RATE, **keys}
        config = {"classes": ["a", "b"], "multi_label": True, "signals": {"x": signal}}
        return edgefuse.load(edgefuse.fit(config)).decide({"x": bark}).outputs["x"][0]

    assert heard() == heard(window={"hop_s": 0.1}) == pytest.approx(0.5)
    assert heard(window={"pool": "mean"}) < 0.05


def test_a_recording_that_was_cut_off_before_its_length_was_written():
    whole = saved(tone())
    for riff_size in (0, 36):
        cut = whole[:4] + struct.pack("<I", riff_size) + whole[8:40] + bytes(4) + whole[44:]
        np.testing.assert_array_equal(Sound.read(cut).samples, Sound.read(whole).samples)
    assert not len(Sound.read(saved(tone(0))).samples)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "it is empty"),
        (b"\0\0\0\x1cftypM4A " + bytes(40), "M4A"),
        (b"\0\0\0\x18ftypheic" + bytes(40), "HEIC"),
        (b"P5 1 1 255 a", "it is a picture, and the model takes sound"),
    ],
)
def test_other_files_are_named_for_what_they_are(model, data, cause):
    with refused("ReadingError", cause):
        watcher(model, "ab", input=RATE)(data)


def without_its_header(mp3):
    """As an encoder writes to a pipe, where it cannot go back to fill in the length."""
    return mp3[mp3.index(mp3[:2], mp3.index(b"Xing") + 150) :]


def test_a_file_is_read_whole_or_refused():
    noise = np.random.default_rng(0).uniform(-0.5, 0.5, 44100)
    samples = np.r_[noise, tone(4, 44100)]
    files = {form: saved(samples, 44100, form) for form in ("MP3", "WAV", "OGG", "FLAC")}
    mp3, tag = files["MP3"], b"TAG" + bytes(125)
    piped = without_its_header(mp3)
    for data in (piped, mp3 + tag + mp3, *(whole + whole for whole in files.values())):
        with pytest.raises(ValueError, match=r"more sound than its header says|not a whole WAV"):
            Sound.read(data)
    cover = b"APETAGEX" + np.random.default_rng(0).bytes(300_000)
    for data in (*files.values(), mp3 + tag, mp3 + cover):
        assert len(Sound.read(data).samples) == len(samples)


@pytest.mark.parametrize(("form", "subtype"), [("MP3", None), ("OGG", "VORBIS"), ("OGG", "OPUS")])
def test_a_file_that_is_cut_short_is_refused(form, subtype):
    whole = saved(np.random.default_rng(0).uniform(-0.5, 0.5, 5 * 48000), 48000, form, subtype)
    assert len(Sound.read(whole + b"TAG" + bytes(125)).samples) == 5 * 48000
    for share in (0.5, 0.7, 0.95, 0.98):
        with pytest.raises(ValueError, match="cut short"):
            Sound.read(whole[: int(share * len(whole))])


def test_an_ogg_file_cut_anywhere_in_its_last_page_is_refused():
    ogg = saved(np.random.default_rng(0).uniform(-0.5, 0.5, 44100), 44100, "OGG")
    start = ogg.rindex(b"OggS")
    for end in (start + 6, start + 26, start + 27, start + 30, len(ogg) - 1):
        with pytest.raises(ValueError, match=r"cut short|not a whole"):
            Sound.read(ogg[:end])


def test_a_file_that_never_gave_its_length_is_not_taken_for_cut():
    noise = np.random.default_rng(0).uniform(-0.5, 0.5, 5 * 44100)
    ogg = saved(noise, 44100, "OGG")
    assert len(Sound.read(ogg[: ogg.rindex(b"OggS")]).samples) > 4 * 44100
    # Its first frames are small, so the decoder's estimate of its length is far too high.
    mp3 = without_its_header(saved(np.r_[np.zeros(44100), noise], 44100, "MP3"))
    title = b"ID3\4\0\0\0\0\0\x20TIT2\0\0\0\5\0\0\3Info" + bytes(17)  # not the tag of that name
    assert len(Sound.read(title + mp3).samples) >= 6 * 44100


@pytest.fixture
def tone_finder(tmp_path):
    """y is the share of a window's power that is at 500 Hz, and a constant to compare it with."""
    turns = 2 * np.pi * 500 * np.arange(1600) / 16000
    constants = {"waves": np.float32([np.sin(turns), np.cos(turns)]).T / np.float32(800**0.5)}
    constants |= {"tiny": np.float32(1e-9), "half": np.float32([[0.5]])}
    nodes = [
        ("MatMul", ["x", "waves"], ["parts"]),
        ("ReduceSumSquare", ["parts"], ["at_500"]),
        ("ReduceSumSquare", ["x"], ["power"]),
        ("Add", ["power", "tiny"], ["all"]),
        ("Div", ["at_500", "all"], ["share"]),
        ("Concat", ["share", "half"], ["y"], {"axis": 1}),
    ]
    return onnx_graph(tmp_path / "t.onnx", nodes, {"x": [1, 1600]}, {"y": [1, 2]}, constants)


@pytest.mark.parametrize("spare", ["hiss", "inverted", "silent", "alike"])
@pytest.mark.parametrize("kind", ["logits", "scores"])
def test_a_sound_on_one_channel_is_not_lost_in_the_mix(tone_finder, spare, kind):
    hiss, clear = np.random.default_rng(0).uniform(-0.9, 0.9, 8000), tone(height=0.05)
    other = {"hiss": hiss, "inverted": -clear, "silent": hiss / 1000, "alike": clear / 1.2}[spare]
    output = watcher(tone_finder, "ab", kind, input=RATE)
    runs = counted(output.runtime)
    for stereo in (np.c_[clear, other], np.c_[other, clear]):
        assert output(saved(stereo))[0] > 0.99
        assert output.runtime.decide_batch({"x": [saved(stereo)]}).outputs.values[0][0, 0] > 0.99
        output.runtime.update("x", Sound(stereo, 16000))
        assert output.runtime.decide().outputs["x"][0] > 0.99
    n_windows = 6 * 9
    assert len(runs) == n_windows * (2 if spare in ("hiss", "inverted") else 1)


def test_channels_are_mixed_on_request(tone_finder):
    stereo = np.c_[tone(height=0.05), np.random.default_rng(0).uniform(-0.9, 0.9, 8000)]
    assert watcher(tone_finder, "ab", input=RATE | {"mix": True})(saved(stereo))[0] < 0.05


def test_a_softmax_on_two_channels_still_adds_up(tmp_path):
    nodes = [("ReduceMax", ["x"], ["peak"], {"axes": [1]}), ("Sub", ["one", "peak"], ["rest"])]
    nodes += [("Concat", ["peak", "rest"], ["y"], {"axis": 1})]
    model = onnx_graph(
        tmp_path / "p.onnx", nodes, {"x": [1, 1600]}, {"y": [1, 2]}, {"one": np.float32(1)}
    )
    output = watcher(model, "ab", "probabilities", input=RATE)
    np.testing.assert_allclose(output(np.c_[tone(height=0.9), -tone()]), [0.7, 0.3], atol=1e-3)
    np.testing.assert_allclose(output(np.c_[tone(height=0.9), tone() * 0]), [0.9, 0.1], atol=1e-3)
