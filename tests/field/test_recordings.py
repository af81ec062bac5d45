"""A card of recordings in, a table of detections out."""

import csv
import gc
import io
import json
import os
import pty
import subprocess
import weakref
from contextlib import suppress
from datetime import datetime
from pathlib import Path

import numpy as np
import pytest
import yaml
from click.testing import CliRunner

import edgefuse
from bench.recordings import listener, matches, write_card
from edgefuse.cli import cli
from edgefuse.field.review.app import make_app
from edgefuse.field.sources.recorder import Recorder
from edgefuse.field.sources.roles import started_at
from edgefuse.media import Sound
from tests.field.helpers import rows_of
from tests.field.sensors import (
    GREY,
    RATE_HZ,
    colour_signal,
    fitted_on_outputs,
    peak_signal,
    picture,
    write_video,
)
from tests.field.test_sources import ran, soundfile
from tests.helpers import EDGEFUSE, mutated

LOUD = '=Turdus "merula"_Blackbird'


def config_of(folder, classes=("quiet", LOUD), **others):
    heard = peak_signal(folder)
    return {"classes": list(classes), "multi_label": True, "signals": {"heard": heard, **others}}


@pytest.fixture(scope="module")
def artifact(tmp_path_factory):
    """Says yes to its second class where a tenth of a second has a loud sample."""
    folder = tmp_path_factory.mktemp("recordings")
    config = config_of(folder)
    label = np.arange(400) % 2
    logits = np.stack([0 * label, 5 * label + np.random.default_rng(0).normal(0, 1, 400)], 1)
    rows = {"heard.output": logits, "label": np.stack([0 * label, label], 1)}
    return edgefuse.fit(config, rows).save(folder / "a.efz")


@pytest.fixture
def card(tmp_path):
    (tmp_path / "card").mkdir()
    return tmp_path / "card"


def record(path, length_s, *calls, rate_hz=RATE_HZ, channels=1):
    """Write faint noise with a call at each (start in seconds, end, height)."""
    samples = np.random.default_rng(0).normal(0, 1e-3, (round(length_s * rate_hz), channels))
    for start_s, end_s, height in calls:
        samples[round(start_s * rate_hz) : round(end_s * rate_hz)] = height
    soundfile.write(path, samples, rate_hz)
    return path


def table_of(artifact, card, name="found.csv", *more):
    records = ran(artifact, "--source", f"audio={card}", "--table", card.parent / name, *more)
    with open(card.parent / name, newline="") as file:
        form = {"delimiter": "\t", "quoting": csv.QUOTE_NONE} if name.endswith("txt") else {}
        return list(csv.DictReader(file, **form)), records


def spans(rows):
    return [(Path(row["file"]).name, float(row["start_s"]), float(row["end_s"])) for row in rows]


def test_neighbouring_windows_merge_but_never_across_files(artifact, card):
    (card / "night").mkdir()
    record(card / "a.WAV", 2, (0.52, 0.78, 0.3), (0.6, 0.61, 0.8), (1.97, 2, 0.8))
    record(card / "night/b.flac", 1, (0, 0.02, 0.3))
    record(card / "._a.WAV", 1, (0, 1, 0.8))
    (card / "CONFIG.TXT").write_text("Gain: medium")
    rows, records = table_of(artifact, card)
    assert list(rows[0]) == ["file", "start_s", "end_s", "label", "confidence", "action"]
    assert spans(rows) == [("a.WAV", 0.45, 0.85), ("a.WAV", 1.9, 2), ("b.flac", 0, 0.1)]
    assert [row["action"] for row in rows] == ["act", "act", "ask"]
    assert float(rows[0]["confidence"]) > 0.99 > float(rows[2]["confidence"]) > 0.5
    assert {row["label"] for row in rows} == {"'" + LOUD}
    assert len(records) == 39 + 19 and records[39]["start_s"] == 0


def test_a_folder_is_walked_once_and_within_limits(artifact, card, monkeypatch):
    deepest = card.joinpath(*"d" * 32)
    deepest.mkdir(parents=True)
    record(deepest / "a.wav", 0.1, (0, 0.1, 0.8))
    (deepest / "loop").symlink_to(card)
    (card / "self.wav").symlink_to(card / "self.wav")
    assert spans(table_of(artifact, card)[0]) == [("a.wav", 0, 0.1)]

    def refusal():
        return CliRunner().invoke(cli, ["run", str(artifact), "--source", f"audio={card}"]).output

    (deepest / "d").mkdir()
    assert "32 deep" in refusal()
    (deepest / "d").rmdir()
    monkeypatch.setattr("edgefuse.field.sources.recordings.MAX_RECORDINGS", 0)
    assert "limit of 0 recordings" in refusal()


@pytest.mark.parametrize(("rate_hz", "channels"), [(16_000, 1), (44_100, 2), (8000, 1)])
def test_windows_cover_any_length_at_their_true_times(artifact, card, rate_hz, channels):
    rng = np.random.default_rng(rate_hz)
    lengths_s = [0.04, 0.1, 20, 20.01, rng.uniform(40, 42)]
    for i, length_s in enumerate(lengths_s):
        call = length_s - 0.02, length_s - 0.01, 0.8
        record(card / f"{i}.wav", length_s, call, rate_hz=rate_hz, channels=channels)
    rows, records = table_of(artifact, card)
    assert [end_s for *_, end_s in spans(rows)] == pytest.approx(lengths_s, abs=1e-3)
    for i, length_s in enumerate(lengths_s):
        starts_s = [r["start_s"] for r in records if r["file"].endswith(f"{i}.wav")]
        last_s = max(length_s - 0.1, 0)
        assert starts_s == pytest.approx([*np.arange(0, last_s - 1e-4, 0.05), last_s], abs=2e-4)


def test_raven_gets_the_recordings_end_to_end(tmp_path, card):
    config = config_of(tmp_path, ["quiet", "Turdus merula_Eurasian Blackbird"])
    config["signals"]["heard"]["kind"] = "scores"
    record(card / "a.wav", 2)
    second = record(card / "b.wav", 1, (0.52, 0.53, 0.09))
    [row], _ = table_of(edgefuse.fit(config).save(tmp_path / "a.efz"), card, "found.txt")
    assert float(row.pop("Confidence")) > 0.5
    assert row == {
        "Selection": "1",
        "View": "Spectrogram 1",
        "Channel": "1",
        "Begin Time (s)": "2.4500",
        "End Time (s)": "2.6000",
        "Low Freq (Hz)": "0",
        "High Freq (Hz)": "8000",
        "Common Name": "Eurasian Blackbird",
        "Species Code": "Turdus merula_Eurasian Blackbird",
        "Begin Path": str(second),
        "File Offset (s)": "0.4500",
        "Action": "ask",
    }


@pytest.mark.parametrize("name", ["found.csv", "found.txt"])
def test_a_strange_file_name_stays_in_its_cell(artifact, card, name):
    record(card / "a.wav", 0.1, (0, 0.1, 0.8)).rename(card / 'a\t=1,"\n\x1b\udcff.wav')
    [row], _ = table_of(artifact, card, name, "--log", card.parent / "audit.db")
    assert None not in row and list(row.values())[-1] == "act"


def test_a_damaged_recording_is_named_and_the_rest_is_done(artifact, card):
    (card / "a.wav").write_bytes(b"")
    (card / "b.wav").write_bytes(b"RIFF" + bytes(range(256)) * 20)
    whole = record(card / "c.flac", 20, (1.02, 1.03, 0.8), (19.02, 19.03, 0.8)).read_bytes()
    third = len(whole) // 3
    (card / "c.flac").write_bytes(whole[:third] + bytes(third) + whole[2 * third :])
    # The battery ran out before the recorder had written the length.
    whole = record(card / "d.wav", 1, (0.52, 0.53, 0.8)).read_bytes()
    (card / "d.wav").write_bytes(whole[:4] + bytes(4) + whole[8:40] + bytes(4) + whole[44:])
    (card / "e.wav").write_bytes(whole[:-5001])
    rows, records = table_of(artifact, card)
    assert spans(rows) == [("c.flac", 0.95, 1.1), ("d.wav", 0.45, 0.6), ("e.wav", 0.45, 0.6)]
    errors = [r["error"] for r in records if "error" in r]
    assert all(x in e for x, e in zip(["a.wav", "b.wav", "c.flac", "e.wav"], errors, strict=True))


def test_no_damage_stops_the_card(artifact, card):
    rng = np.random.default_rng(0)
    for suffix in ("wav", "flac", "ogg", "mp3"):
        whole = record(card / f"a.{suffix}", 0.2).read_bytes()
        for i in range(10):
            (card / f"b{i}.{suffix}").write_bytes(mutated(whole[:80], rng) + whole[80:])
    record(card / "z.wav", 0.1, (0, 0.1, 0.8))
    rows, records = table_of(artifact, card)
    assert spans(rows)[-1] == ("z.wav", 0, 0.1)
    named = " ".join(r.get("error") or r["file"] for r in records)
    assert all(path.name in named for path in card.iterdir())


def test_mistakes_are_refused_and_replace_no_table(artifact, card, tmp_path):
    (table := tmp_path / "found.csv").write_text("kept")
    given = artifact, "--source", f"audio={card}", "--table"
    assert "holds no recording" in ran(*given, table, status=2)
    (card / "a.wav").write_text("no sound")
    assert "a.wav" in ran(*given, table, status=2)
    record(card / "a.wav", 0.1)
    assert ".csv or .txt" in ran(*given, tmp_path / "found.xlsx", status=2)
    assert "audit log" in ran(*given, tmp_path / "x.csv", "--log", tmp_path / "x.csv", status=2)
    assert "absent" in ran(*given, tmp_path / "absent/found.csv", status=2)
    assert "--source" in ran(artifact, "--table", table, status=2)
    sources = {"audio": {"audio": "card"}, "bell": {"mqtt": "bell"}}
    path = tmp_path / "sources.yaml"
    path.write_text(yaml.safe_dump({"sources": sources, "event": {"opens": "bell"}}))
    assert "a folder of recordings needs" in ran(artifact, "--sources", path, status=2)
    assert "--table needs" in ran(artifact, "--sources", path, "--table", table, status=2)
    assert table.read_text() == "kept"


def test_the_review_page_plays_the_part_that_was_asked_about(artifact, card, log, monkeypatch):
    path = record(card / "a.wav", 2, (1.51, 1.52, 0.3), rate_hz=48_000)
    monkeypatch.chdir(card.parent)
    records = ran(artifact, "--source", "audio=card", "--log", log)
    asked = next(r for r in records if r["labels"])
    part = {"file": str(path), "start_s": 1.45, "end_s": 1.55}
    assert part.items() <= asked.items()
    assert part.items() <= json.loads(rows_of(log)[asked["id"] - 1]["extras"]).items()
    played = make_app(log).test_client().get(f"/api/media/{asked['id']}").data
    samples, rate_hz = soundfile.read(io.BytesIO(played))
    assert (len(samples), np.argmax(samples > 0.2)) == (0.1 * rate_hz, 0.06 * rate_hz)


def test_a_terminal_shows_a_bar_in_place_of_records(artifact, card):
    record(card / "dawn.wav", 1, (0.52, 0.53, 0.8))
    ours, theirs = pty.openpty()
    command = [*EDGEFUSE, "run", artifact, "--source", f"audio={card}", "--table", card / "a.csv"]
    shown, env = b"", os.environ | {"TERM": "xterm"}
    with subprocess.Popen(command, stdout=theirs, stderr=theirs, env=env), suppress(OSError):
        os.close(theirs)
        while chunk := os.read(ours, 4096):
            shown += chunk
    os.close(ours)
    assert b"dawn.wav" in shown and b"%" in shown and b"a.csv: 1." in shown
    assert b"Confidence" not in shown


@pytest.mark.parametrize(
    ("name", "started"),
    [
        ("20240501_053000.WAV", datetime(2024, 5, 1, 5, 30)),
        ("24F3190361DA539A_20240501_053000T.WAV", datetime(2024, 5, 1, 5, 30)),
        ("SMM01234_20231231_235959.wav", datetime(2023, 12, 31, 23, 59, 59)),
        ("SM301234__0__20150601$041500.wav", datetime(2015, 6, 1, 4, 15)),
        ("20241301_053000.WAV", None),
        ("20240501_053000/dawn.wav", None),
    ],
)
def test_a_recording_starts_when_its_name_says(name, started):
    assert started_at(Path(name)) == started


@pytest.fixture
def dated(tmp_path):
    """Return what runs on a recording beside two clocks and a value, and gives what each was."""
    names = ("hour", "week", "place")
    signals = {name: {"kind": "category"} for name in names} | {"seen": colour_signal(tmp_path)}
    artifact = fitted_on_outputs(config_of(tmp_path, **signals)).save(tmp_path / "a.efz")

    def run(**recording):
        sources = {"hour": {"clock": "hour"}, "week": {"clock": "week"}, "place": {"value": 0}}
        (tmp_path / "s.yaml").write_text(yaml.safe_dump({"sources": sources | recording}))
        log = tmp_path / f"{len(list(tmp_path.iterdir()))}.db"
        ran(artifact, "--sources", tmp_path / "s.yaml", "--log", log, "--every-frame")
        found = (json.loads(row["extras"])["categories"] for row in rows_of(log))
        return list(dict.fromkeys(tuple(map(one.get, names)) for one in found))

    return run


def test_each_recording_has_its_own_clock_or_none(dated, card):
    for name in ("20240107_235959", "20240229_050000", "20241231_120000", "undated"):
        record(card / f"{name}.WAV", 1.2)
    clocks = [("23", "1"), ("0", "2"), ("5", "8"), ("12", "48"), (None, None)]
    assert dated(audio={"audio": "card/"}) == [(*clock, "0") for clock in clocks]


def test_a_video_has_its_own_clock_or_none(dated, tmp_path):
    for name in ("20240107_235959.mkv", "porch.mkv"):
        write_video(tmp_path / name, [picture(GREY)] * 15)
    assert dated(frame={"video": "20240107_235959.mkv"}) == [("23", "1", "0"), ("0", "2", "0")]
    assert dated(frame={"video": "porch.mkv"}) == [(None, None, "0")]


def test_history_starts_afresh_in_each_file(tmp_path, card):
    config = config_of(tmp_path, before={"kind": "history"}) | {"multi_label": False}
    artifact = fitted_on_outputs(config).save(tmp_path / "a.efz")
    for name in "ab":
        record(card / f"{name}.wav", 0.2)
    records = ran(artifact, "--source", f"audio={card}")
    assert ["before" in r["missing"] for r in records] == [True, False, False] * 2


def test_memory_does_not_wait_for_the_garbage_collector(artifact, card, monkeypatch):
    for i in range(4):
        record(card / f"{i}.wav", 1)
    counts = []

    def count(*_):
        kinds = [type(x).__name__ for x in gc.get_objects()]
        counts.append((kinds.count("Sound"), kinds.count("Graph")))

    monkeypatch.setattr(Recorder, "complain", count)
    for i in range(4):
        (card / f"{i}x.wav").touch()
    runtime, sound = edgefuse.load(artifact), Sound(np.ones(1600), RATE_HZ)
    gc.disable()
    try:
        table_of(artifact, card)
        runtime.decide({"audio": sound})
        heard = weakref.ref(sound)
        del sound
        assert heard() is None and counts == counts[:1] * 4
    finally:
        gc.enable()


def test_real_sounds_are_found_where_they_were_put(shared_data, tmp_path):
    placed = write_card(shared_data / "pretrained/esc10", tmp_path / "card", 1)
    table_of(
        listener(shared_data / "pretrained/models").save(tmp_path / "a.efz"), tmp_path / "card"
    )
    is_within, is_alike = matches(placed, tmp_path / "found.csv")
    assert is_within.any(axis=1).all() and (is_within & is_alike).any()
