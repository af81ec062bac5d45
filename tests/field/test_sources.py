"""`run` on recordings and streams, the reuse of outputs, and mistakes in the sources file."""

import ctypes.util
import io
import json
import os
import queue
import re
import ssl
import subprocess
import sys
import threading
import types
from contextlib import closing
from itertools import chain

import numpy as np
import pytest
from click.testing import CliRunner

import edgefuse
from edgefuse.cli import cli
from edgefuse.cli.run import _RowPrinter
from edgefuse.field.sources import capture
from edgefuse.field.sources.spec import SourceSpec
from tests.field.helpers import rows_of
from tests.field.sensors import (
    GREEN,
    GREY,
    RATE_HZ,
    RED,
    WINDOW,
    Camera,
    Rig,
    colour_signal,
    fitted_on_outputs,
    peak_signal,
    picture,
    write_video,
)
from tests.helpers import EDGEFUSE, mutated, need, program

av, soundfile = pytest.importorskip("av"), pytest.importorskip("soundfile")


@pytest.fixture(scope="module")
def artifact(tmp_path_factory):
    folder = tmp_path_factory.mktemp("media")
    signals = {"seen": colour_signal(folder), "heard": peak_signal(folder)}
    config = {"classes": ["red", "green"], "signals": signals | {"other": {"kind": "logits"}}}
    return fitted_on_outputs(config).save(folder / "a.efz")


def ran(*arguments, status=0):
    done = CliRunner().invoke(cli, ["run", *map(str, arguments)], catch_exceptions=False)
    assert done.exit_code == status, done.output
    return done.stderr if status else list(map(json.loads, done.stdout.splitlines()))


def test_a_video_gives_a_record_for_every_frame_and_reuses_for_a_second(artifact, tmp_path, log):
    video = write_video(tmp_path / "v.mkv", map(picture, [RED] * 25 + [GREEN] * 15))
    every = ran(artifact, "--source", f"frame={video}", "--every-frame")
    records = ran(artifact, "--source", f"frame={video}", "--log", log, "--site", "porch")
    assert [r["time"] for r in records] == pytest.approx(np.arange(40) / 10)
    assert [r["label"] for r in every] == ["red"] * 25 + ["green"] * 15
    for one, other in zip(every, records, strict=True):
        assert other.items() >= (one | {"site": "porch"}).items() and "reused" not in one
    assert [i for i, r in enumerate(records) if "reused" not in r] == [0, 10, 20, 25, 35]
    assert len({r["id"] for r in records}) == len(rows_of(log)) == 5


def test_fps_and_a_period_thin_a_recording(artifact, tmp_path):
    write_video(tmp_path / "v.mkv", [picture(RED)] * 30, fps=30)
    (tmp_path / "s.yaml").write_text("sources: {frame: {video: v.mkv, fps: 10}}")
    assert len(ran(artifact, "--sources", tmp_path / "s.yaml")) == 10
    records = ran(artifact, "--sources", tmp_path / "s.yaml", "--every", 0.5)
    assert [(r["time"], r["label"]) for r in records[:2]] == [(0.5, "red"), (1.0, "red")]


def test_a_thin_crack_in_a_large_noisy_picture_is_a_change(artifact, tmp_path, monkeypatch):
    sources = {"sources": {"frame": {"video": "/dev/video0"}}}
    rig = Rig(edgefuse.load(artifact), sources, tmp_path, monkeypatch)
    rng = np.random.default_rng(0)
    frames = [picture(GREY, (1080, 1920)) + rng.integers(9, size=(1080, 1920, 1), dtype="u1")]
    frames += [np.roll(frames[0], shift, 1) for shift in (100, 200)]
    frames[2][500:502, 900:930] = 10
    assert ["reused" in rig.show(frame)[0] for frame in frames] == [False, True, False]


def test_a_reused_output_causes_no_new_action(artifact, tmp_path, monkeypatch):
    runtime, shown = edgefuse.load(artifact), []
    model = runtime.signals[0].model
    monkeypatch.setattr(model, "run", lambda x, run=model.run: shown.append(1) or run(x))
    sources = {"sources": {"frame": {"video": "/dev/video0"}}}
    rig = Rig(runtime, sources, tmp_path, monkeypatch)
    assert [rig.show(picture(GREY))[0]["action"] for _ in range(3)] == ["ask"] * 3
    assert (rig.say("readings/other", [0, 0.1])[0]["action"], len(shown)) == ("ask", 1)
    assert (rig.say("readings/other", [0, 4])[0]["action"], len(shown)) == ("act", 2)


@pytest.mark.parametrize(("rate_hz", "channels"), [(RATE_HZ, 1), (44_100, 2)])
def test_no_sample_of_a_recording_goes_unheard(artifact, tmp_path, rate_hz, channels):
    samples = np.zeros((int(3.33 * rate_hz), channels))
    clicks_s = [0.0, 0.72, 1.51, 2.24, 3.32]
    for at_s in clicks_s:
        samples[int(at_s * rate_hz) :][: rate_hz // 200] = 0.8
    soundfile.write(tmp_path / "s.wav", samples, rate_hz)
    records = ran(artifact, "--source", f"audio={tmp_path / 's.wav'}")
    loud_s = np.array([r["time"] for r in records if r["confidence"] > 0.9])
    late_s = loud_s[:, None] - clicks_s
    is_heard = (late_s > 0) & (late_s < WINDOW / RATE_HZ + 0.01)
    assert is_heard.any(0).all() and is_heard.any(1).all() and len(records) == 66


def test_joined_recordings_may_differ_in_rate(artifact, tmp_path):
    with open(tmp_path / "s.mp3", "wb") as file:
        for rate_hz, height in ((16_000, 0.0), (44_100, 0.8)):
            soundfile.write(part := io.BytesIO(), np.full(rate_hz, height), rate_hz, format="MP3")
            file.write(part.getvalue())
    records = ran(artifact, "--source", f"audio={tmp_path / 's.mp3'}")
    assert {r["action"] for r in records if 1.4 < r["time"] < 1.9} == {"act"}


def test_a_period_hears_and_keeps_all_of_its_sound(artifact, tmp_path, log):
    samples = np.zeros(22 * RATE_HZ)
    samples[RATE_HZ], samples[-RATE_HZ] = 0.01, 0.8
    soundfile.write(tmp_path / "s.wav", samples, RATE_HZ)
    given = artifact, "--source", f"audio={tmp_path / 's.wav'}", "--every"
    records = ran(*given, 10, "--log", log, "--keep-asked", tmp_path / "asked")
    assert [r["action"] for r in records] == ["ask", "ask", "act"]
    assert soundfile.read(*(tmp_path / "asked").glob("1-*.wav"))[0].argmax() == RATE_HZ
    assert [(r["start_s"], r["end_s"]) for r in ran(*given, 120)] == [(0, 22)]
    video = write_video(tmp_path / "v.mkv", [picture(GREY)])
    assert "unheard" in ran(*given, 120, "--source", f"frame={video}", status=2)


def test_the_table_says_when_in_a_recording(capsys):
    record = {"label": "red", "confidence": 1, "action": "act", "reason": None, "missing": {}}
    _RowPrinter(("red",)).write([record | {"time": 3659.97}])
    heads, row = map(str.split, capsys.readouterr().out.splitlines())
    assert (heads[:3], row[:3]) == (["Row", "Time", "Label"], ["1", "1:01:00.0", "red"])


def test_a_picture_and_its_sound_play_together_and_are_kept(artifact, tmp_path, log):
    video = write_video(tmp_path / "v.mkv", [picture(GREY)] * 20)
    soundfile.write(tmp_path / "s.flac", np.repeat([0, 0.8], RATE_HZ), RATE_HZ)
    given = "--source", f"frame={video}", "--source", f"audio={tmp_path / 's.flac'}"
    records = ran(artifact, *given, "--log", log, "--keep-asked", tmp_path / "asked")
    assert {(r["time"] > 1, r["action"]) for r in records} == {(False, "ask"), (True, "act")}
    last = [r for r in records if r["action"] == "ask"][-1]["id"]
    [sound] = (tmp_path / "asked").glob(f"{last}-*.wav")
    assert soundfile.info(sound).duration == 1 and len([*sound.parent.glob(f"{last}-*.jpg")]) == 1


def test_a_damaged_recording_costs_only_its_bad_frames(artifact, tmp_path):
    rng = np.random.default_rng(0)
    frames = rng.integers(256, size=(20, 48, 64, 3), dtype=np.uint8)
    whole = write_video(tmp_path / "v.ts", frames, 25, "mpeg2video").read_bytes()
    counts = []
    for content in [whole[: len(whole) // 2], *(mutated(whole, rng) for _ in range(10))]:
        (tmp_path / "v.ts").write_bytes(content)
        counts.append(len(ran(artifact, "--source", f"frame={tmp_path / 'v.ts'}")))
    assert 3 < counts[0] < 20 and min(counts[1:]) > 15
    (tmp_path / "v.ts").write_text("no video")
    assert "v.ts" in ran(artifact, "--source", f"frame={tmp_path / 'v.ts'}", status=2)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("sources: {frme: {video: /dev/video0}}", "sources.frme: .* Did you mean 'frame'"),
        ("sources: {frame: {vidoe: a}}", "sources.frame.vidoe: .* Did you mean 'video'"),
        ("sources: {frame: {video: /dev/video0, field: a}}", "field: .*choices: fps"),
        ("sources: {other: {video: /dev/video0}}", "no model takes a picture .* frame"),
        ("sources: {other: {clock: minute}}", "other.clock: .* hour, weekday, month"),
        ("sources: {frame: {video: /dev/video0, rotate: 45}}", "frame.rotate: .*90, 180 or 270"),
        ("sources: {frame: {video: /dev/video0, region: [0, 0, 640, 480]}}", "region: .*0 to 1"),
        ("sources: {frame: {video: /dev/video0, region: [0.5, 0, 0.5, 1]}}", "region: .*x1 < x2"),
        ("sources: {frame: {video: /dev/video0, mask: [0, 0, 1, 1]}}", r"mask\[0\]: .*a list of"),
        (f"sources: {{frame: {{video: /dev/video0, mask: {[[0, 0, 1, 1]] * 101}}}}}", "of 100 "),
        ("sources: {other: {mqtt: a, rotate: 90}}", "rotate: `mqtt` has no such key"),
        ("sources: {other: {mqtt: a/#}}", "one whole topic"),
        ("sources: {other: {mqtt: a}}\nevent: {opens: bell}", "event.opens: .*choices: other"),
        ("sources: {frame: {video: 'rtps://me:hunter2@127.0.0.1/a'}}", "choices: rtsp"),
        ("sources: {frame: {video: 'me:hunter2@127.0.0.1/a'}}", "there is no file"),
        ("sources: {frame: {video: '127.0.0.1/x.cgi?user=me&pwd=hunter2'}}", "there is no file"),
        ("sources: {audio: {audio: '127.0.0.1/user=me_password=hunter2'}}", "there is no file"),
        ("sources: {audio: {audio: 'me:hunter2@localhost'}}", "there is no file"),
        ("sources: {audio: {audio: dawn.wav}}", "no file .*dawn.wav"),
        ("sources: {frame: {video: picamera, options: {hflip: 1}}}", "hflip: .*video_size"),
        ("sources: {frame: {video: picamera, options: {video_size: hd}}}", "1280x960"),
        ("sources: {audio: {audio: default, options: {rate: 8000}}}", "rate: .*sample_rate"),
        ("sources: {frame: 'rtsp://me:hunter2@127.0.0.1/a'}", "frame: expected a mapping"),
        ("sources: {frame: {fps: 'http://127.0.0.1/?pwd=hunter2'}}", "frame.fps"),
        ("sources: {frame: {video: rtsp://me:a,hunter2,b@127.0.0.1/a}}", "quotes"),
        ("sources: {frame: {video: 'rtsp://me:hunter2@127.0.0.1/a}}", "not valid YAML"),
    ],
)
def test_a_mistake_names_the_file_and_the_key_and_never_a_password(artifact, tmp_path, text, said):
    (tmp_path / "s.yaml").write_text(text)
    error = ran(artifact, "--sources", tmp_path / "s.yaml", status=2)
    assert "s.yaml: " in error and "hunter2" not in error
    assert re.search(said, error), error


@pytest.mark.parametrize(
    "address",
    ["rtsp://me:hunter2@127.0.0.1/a?b=c", "127.0.0.1/x.cgi?u=me&p=hunter2", "me:hunter2@localhost"],
)
def test_an_address_in_the_wrong_place_is_not_repeated(artifact, address):
    for wrong in ([address], ["--source", address], ["--sources", address], ["rows.csv", address]):
        assert "hunter2" not in ran(artifact, *wrong, status=2)
    for command in (["serve", str(artifact)], ["serve"], ["inspect"], []):
        done = CliRunner().invoke(cli, [*command, address])
        assert done.exit_code == 2 and "hunter2" not in done.output


def test_a_stream_is_cut_and_restored_and_decisions_carry_on(artifact, tmp_path, log):
    camera, lines = Camera(), queue.SimpleQueue()
    soundfile.write(tmp_path / "s.flac", np.full(120 * RATE_HZ, 0.01), RATE_HZ)
    sources = {"frame": {"video": camera.address, "max_age_s": 1}, "audio": {"audio": "s.flac"}}
    (tmp_path / "s.yaml").write_text(json.dumps({"sources": sources}))
    command = [*EDGEFUSE, "run", artifact, "--sources", tmp_path / "s.yaml", "--log", log]
    child = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    threading.Thread(target=lambda: [*map(lines.put, child.stdout)], daemon=True).start()

    def until(label=None):
        while True:
            record = json.loads(lines.get(timeout=30))
            is_seen = "seen" not in record["missing"]
            if (record["label"] if is_seen else None) == label and "heard" not in record["missing"]:
                return record

    try:
        for state, label in ((RED, "red"), ("cut", None), (GREEN, "green"), ("silent", None)):
            camera.state = state
            until(label), until(label)
        camera.state = RED
        until("red")
    finally:
        child.terminate()
        printed = child.stderr.read()
        camera.close()
    assert child.wait(20) == 0 and "'frame' is missing" in printed and "is back" in printed
    assert "hunter2" not in printed and b"hunter2" not in log.read_bytes()


@pytest.mark.parametrize("name", ["default", "porch_mic"])
def test_a_microphone_is_read_through_the_systems_own_alsa(artifact, tmp_path, name):
    need(ctypes.util.find_library("portaudio"), "libportaudio2")
    np.full(10**6, 0.8, np.float32).tofile(tmp_path / "sound")
    device = f'type file; slave.pcm {{type null}}; infile "{tmp_path}/sound"; file "/dev/null"'
    devices = {"default": "type null"} | {name: device}
    (tmp_path / "alsa").write_text("".join(f"pcm.{n} {{{own}}}\n" for n, own in devices.items()))
    command = [*EDGEFUSE, "run", artifact, "--source", f"audio={name}"]
    env = os.environ | {"ALSA_CONFIG_PATH": str(tmp_path / "alsa")}
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=env) as child:
        record = json.loads(child.stdout.readline())
        child.terminate()
        child.communicate(timeout=30)
    assert (record["label"], record["action"], child.returncode) == ("green", "act", 0)


MODULE_2 = [  # the IMX219's modes, as picamera2 lists them
    {"size": (640, 480), "bit_depth": 10, "crop_limits": (1000, 752, 1280, 960)},
    {"size": (1640, 1232), "bit_depth": 10, "crop_limits": (0, 0, 3280, 2464)},
    {"size": (1920, 1080), "bit_depth": 10, "crop_limits": (680, 692, 1920, 1080)},
    {"size": (3280, 2464), "bit_depth": 10, "crop_limits": (0, 0, 3280, 2464)},
]


@pytest.mark.parametrize(
    ("size", "mode", "shape"),
    [
        (None, (1640, 1232), (960, 1280)),
        ("640x480", (1640, 1232), (480, 640)),
        ("1920x1440", (3280, 2464), (1440, 1920)),
    ],
)
def test_picamera_gives_the_whole_field_in_rgb_from_a_stand_in(monkeypatch, size, mode, shape):
    class Picamera2(types.SimpleNamespace):
        def __init__(self, number):
            super().__init__(create_video_configuration=dict, start=lambda: None)
            self.sensor_modes = MODULE_2

        def __enter__(self):
            return self

        def __exit__(self, *_):
            pass

        def configure(self, configuration):
            assert configuration["sensor"] == {"output_size": mode, "bit_depth": 10}
            self.main = configuration["main"]

        def capture_array(self, wait):
            is_rgb = self.main["format"] == "BGR888"
            return picture(RED if is_rgb else RED[::-1], self.main["size"][::-1])

    monkeypatch.setitem(sys.modules, "picamera2", types.SimpleNamespace(Picamera2=Picamera2))
    source = SourceSpec(video="picamera", options=size and {"video_size": size})
    pixels = next(capture.captured(source))[1].to_ndarray(format="rgb24")
    assert (pixels == RED).all() and pixels.shape[:2] == shape


def test_picamera_that_was_built_for_another_numpy_says_so(monkeypatch, tmp_path):
    (tmp_path / "picamera2.py").write_text("raise ValueError('numpy.dtype size changed')")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(edgefuse.DataError, match="numpy<2"):
        next(capture.captured(SourceSpec(video="picamera")))


def test_a_cut_frame_of_motion_jpeg_is_dropped_and_the_camera_goes_missing():
    with closing(Camera()) as camera:
        frames = capture.captured(SourceSpec(video=camera.address, max_age_s=0.5))
        next(frames)
        camera.share, camera.state = 0.2, GREEN
        with pytest.raises(edgefuse.DataError, match="damaged"):
            for _, frame in frames:  # those that were on their way
                assert np.abs(frame.to_ndarray(format="rgb24").mean((0, 1)) - RED).max() < 5


@pytest.mark.parametrize(("codec", "n_lost"), [("mjpeg", 1), ("libx264", 1), ("libx264", 3)])
def test_a_damaged_frame_is_dropped_with_those_built_on_it(tmp_path, codec, n_lost, caplog):
    rng = np.random.default_rng(0)
    with av.open(str(path := tmp_path / "v.avi"), "w") as container:
        options = {"g": "4", "bf": "0", "sc_threshold": "0"} if n_lost > 1 else {"g": "1"}
        stream = container.add_stream(codec, 10, options, width=320, height=240)
        stream.codec_context.pix_fmt = "yuvj420p"
        frames = rng.integers(256, size=(12, 240, 320, 3), dtype=np.uint8)
        packets = [*chain(*map(stream.encode, [*map(av.VideoFrame.from_ndarray, frames), None]))]
        cut = av.Packet(bytes(packets[5])[: packets[5].size // 5])
        for name in ("stream", "pts", "dts", "time_base"):
            setattr(cut, name, getattr(packets[5], name))
        container.mux([*packets[:5], cut, *packets[6:]])
    assert len(list(capture.captured(SourceSpec(video=str(path))))) == 12 - n_lost
    assert f"{n_lost} damaged" in caplog.text


@pytest.mark.parametrize("scheme", ["https", "rtsps"])
def test_a_camera_over_tls_is_trusted_as_the_system_trusts_it(tmp_path, monkeypatch, scheme):
    key, cert = tmp_path / "key.pem", tmp_path / "cert.pem"
    request = (
        "req -x509 -newkey rsa:2048 -nodes -subj /CN=localhost -addext subjectAltName=DNS:localhost"
    )
    command = [program("openssl"), *request.split(), "-keyout", key, "-out", cert]
    subprocess.run(command, check=True, capture_output=True)
    (context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(cert, key)

    def problem(**options):
        """Return why it sent no request. The camera speaks no RTSP, so that gets no further."""
        with closing(Camera(context)) as camera:
            address = camera.address.replace("http", scheme).replace("127.0.0.1", "localhost")
            try:
                next(capture.captured(SourceSpec(video=address, options=options)))
            except edgefuse.DataError as error:
                assert scheme == "rtsps" or not camera.requests
                return None if camera.requests else str(error)

    assert "ca_file" in problem() and "tls_verify" in problem() and "hunter2" not in problem()
    assert problem(ca_file=str(cert)) is problem(tls_verify="0") is None
    monkeypatch.setenv("SSL_CERT_FILE", str(cert))
    assert problem() is None


def test_a_recording_whose_tags_are_not_utf_8_is_read(tmp_path):
    with soundfile.SoundFile(path := tmp_path / "a.wav", "w", RATE_HZ, 1) as file:
        file.title = "cafe"
        file.write(np.zeros(RATE_HZ))
    path.write_bytes(path.read_bytes().replace(b"cafe", b"caf\xe9"))
    end_s, _ = list(capture.captured(SourceSpec(audio=str(path)), 0.5))[-1]
    assert end_s == pytest.approx(1)
