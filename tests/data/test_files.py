"""The same rows, however they were saved, give the same data."""

import io
import json

import numpy as np
import pandas
import pytest

import edgefuse
from edgefuse.config.loading import load_config
from edgefuse.data import read_data, read_stream
from tests.helpers import FUZZ_ROUNDS, mutated

SIGNALS = {"radar": {"kind": "logits"}, "lux": {"kind": "scores"}, "room": {"kind": "category"}}
PLAIN = {"classes": ["empty", "busy"], "signals": SIGNALS}
CONFIG = load_config(PLAIN)[0]
ROWS = {
    "radar": np.array([[1.5, -2.25], [np.nan, np.nan], [0.125, 3]]),
    "lux": np.array([410.5, 12.25, np.nan]),
    "room": np.array(["hall", "", "café"]),
    "time": 1711893900.0 + np.array([0, 60, 120]),
    "label": np.array([0, 1, 1]),
}
CSV = """\
radar.empty,radar.busy,lux,room,time,label
1.5,-2.25,410.5,hall,2024-03-31 14:05:00,empty
,,12.25,,2024-03-31 14:06:00,busy
0.125,3,,café,2024-03-31 14:07:00,busy
"""
HEADER, BODY = CSV.split("\n", 1)
JSONL = """\
{"radar": [1.5, -2.25], "lux": 410.5, "room": "hall", "time": 1711893900, "label": "empty"}
{"radar": null, "lux": 12.25, "time": "2024-03-31T15:06:00+01:00", "label": "busy"}
{"radar": {"busy": 3, "empty": 0.125}, "room": "café", "time": 1711894020, "label": "busy"}
"""
SAVED = {
    "clean": CSV,
    "semicolons and decimal commas": HEADER.replace(",", ";")
    + "\n"
    + BODY.replace(",", ";").replace(".", ","),
    "tabs": CSV.replace(",", "\t"),
    "a BOM and CRLF": "\ufeff" + CSV.replace("\n", "\r\n"),
    "CR alone": CSV.replace("\n", "\r"),
    "capitals": HEADER.upper() + "\n" + BODY.replace("busy", "Busy"),
    "empty rows": CSV.replace("\n", "\n\n,,,,,\n"),
    "a title": "Door sensors, March\n\n" + CSV,
    "spaces": CSV.replace(",", ", "),
    "quotes": "".join('"' + line.replace(",", '","') + '"\n' for line in CSV.splitlines()),
    "NA": CSV.replace(",,12", "NA,NA,12").replace("3,,", "3,NA,"),
    "numbered parts": CSV.replace("radar.empty,radar.busy", "radar.0,radar.1"),
    "R's row names": HEADER + "".join(f'\n"{i}",{row}' for i, row in enumerate(BODY.splitlines())),
    "day first": CSV.replace("2024-03-31", "31/03/2024"),
    "month first": CSV.replace("2024-03-31", "3/31/24"),
    "month by name": CSV.replace("2024-03-31", "31 Mar 2024"),
    "a zone": CSV.replace("2024-03-31 14:0", "Sun 31 Mar 2024 3:0").replace(":00,", " pm UTC+1,"),
    "a note of several lines": CSV.replace("\n", ',"a, ""b""\nc"\n').replace(
        '"a, ""b""\nc"', "n", 1
    ),
    "separators to spare": HEADER + "\n" + BODY.replace("\n", ",,\n"),
    "unavailable": CSV.replace(",,12", "unknown,unavailable,12"),
    "JSON Lines": JSONL,
    "JSON Lines from Windows": "\ufeff" + JSONL.replace("\n", "\r\n\r\n").replace("lux", "Lux"),
}


@pytest.fixture
def read(tmp_path):
    def read(content, name="rows.csv"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_data(tmp_path / name, CONFIG, labelled=True)

    return read


def check(data):
    for name in SIGNALS:
        np.testing.assert_array_equal(data.columns[name], ROWS[name])
    np.testing.assert_array_equal(data.labels, ROWS["label"])
    np.testing.assert_array_equal(data.time, ROWS["time"])


@pytest.mark.parametrize("way", SAVED)
def test_text_files(read, way):
    check(read(SAVED[way]))


def test_arrays_and_frames(tmp_path):
    np.savez(tmp_path / "a.npz", **ROWS)
    np.savez_compressed(tmp_path / "b.npz", **ROWS)
    frame = pandas.read_csv(io.StringIO(CSV), parse_dates=["time"])
    for source in (ROWS, tmp_path / "a.npz", tmp_path / "b.npz", frame):
        check(read_data(source, CONFIG, labelled=True))


@pytest.mark.parametrize(
    ("content", "parts"),
    [
        (CSV.replace("12.25", "dark"), ["line 3", "column 'lux'", "'dark'"]),
        (CSV.replace("410.5", '"1,234"'), ["line 2", "thousands separator"]),
        (CSV.replace("07:00,busy", "07:00,bussy"), ["line 4", "Did you mean 'busy'"]),
        (CSV.replace("2024-03-31", "03/04/2024"), ["which part is the day"]),
        (CSV.replace("2024-03-31", "31 March"), ["line 2", "is not a time"]),
        (CSV.replace("06:00", "06 CST"), ["line 3", "is not a time"]),
        (CSV.replace("2024-03-31", "31/3/24", 1).replace("2024-03-31", "3/31/24"), ["line 3"]),
        (CSV.replace("hall", '"hall'), ["line 2", "quotation mark"]),
        (CSV.replace("lux", "luxx"), ["'luxx' but none called 'lux'"]),
        (CSV.replace(",label", ",truth"), ["no column called 'label'"]),
        (CSV.replace("hall", "hall,way"), ["line 2", "7 cells"]),
        (CSV.replace("radar.busy", "radar.full"), ["none for 'busy'"]),
        (CSV.encode("utf-16"), ["UTF-8"]),
        (CSV.encode("cp1252"), ["line 4", "UTF-8"]),
        (JSONL.replace("12.25,", "12.25"), ["line 2", "as JSON"]),
        (JSONL.replace("[1.5,", "[0, 1.5,"), ["line 1", "'radar'", "found 3"]),
        ("# notes\n" + JSONL.replace('"radar"', '"radar.busy"'), ["line 1", "as JSON"]),
        ("\n\n", ["is empty"]),
    ],
)
def test_errors_name_the_place_and_the_cause(read, content, parts):
    with pytest.raises(edgefuse.DataError) as caught:
        read(content)
    assert [part for part in ("rows.csv", *parts) if part not in str(caught.value)] == []


def test_an_accent_in_either_form_is_one_category():
    rows = {"room": ["caf\u00e9", "hall"] * 20, "label": [0, 1] * 20}
    decision = edgefuse.load(edgefuse.fit(PLAIN, rows)).decide({"room": "Cafe\u0301"})
    assert decision.label == "empty"


def test_a_spreadsheets_day_numbers_are_not_taken_for_seconds(tmp_path):
    lines = [f"{45382.5 + i / 24:.5f},{i},{i % 2}\n" for i in range(12)]
    (tmp_path / "a.csv").write_text("time,lux,label\n" + "".join(lines))
    with pytest.raises(edgefuse.DataError, match="day numbers"):
        edgefuse.fit(PLAIN | {"signals": SIGNALS | {"past": "history"}}, tmp_path / "a.csv")


def test_pickles_are_refused(tmp_path):
    np.savez(tmp_path / "a.npz", lux=np.array([1, None], object))
    with pytest.raises(edgefuse.DataError, match="pickled"):
        read_data(tmp_path / "a.npz", CONFIG)


@pytest.mark.parametrize(
    "odd",
    [None, '{"lux": 2.5, "radar": [1, 2]}', '{"radar": [1e3, -2E-2], "lux": 7}', '{"lux": null}'],
)
def test_many_like_lines_are_read_as_json_reads_them(tmp_path, odd):
    values = np.random.default_rng(0).normal(size=(100, 3)).tolist()
    lines = [json.dumps({"radar": row[:2], "lux": row[2]}) for row in values]
    lines[50] = odd or lines[50]
    (tmp_path / "a.jsonl").write_text("\n".join(lines))
    columns, rows = read_data(tmp_path / "a.jsonl", CONFIG).columns, list(map(json.loads, lines))
    np.testing.assert_array_equal(columns["radar"], [r.get("radar", [np.nan] * 2) for r in rows])
    np.testing.assert_array_equal(columns["lux"], np.array([r["lux"] for r in rows], float))


def test_a_real_file_from_r(shared_data):
    signals = {name: {"kind": "scores"} for name in ("light", "co2")}
    config = load_config({"classes": ["0", "1"], "signals": signals})[0]
    columns = read_data(shared_data / "office_csv/datatest.txt", config).columns
    expected = pandas.read_csv(shared_data / "office_csv/datatest.txt")
    np.testing.assert_allclose(columns["co2"], expected["CO2"])


@pytest.mark.parametrize("form", ["csv", "jsonl", "npz"])
def test_any_damage_is_refused_or_decided_on(tmp_path, form):
    packed, path = io.BytesIO(), tmp_path / f"rows.{form}"
    np.savez(packed, **ROWS)
    content = {"csv": CSV.encode(), "jsonl": JSONL.encode(), "npz": packed.getvalue()}[form]
    pieces = [b",", b";", b'"', b"\n", b"[", b"{}", b"null", b"1e999", b"\xff", b"\0", b"9" * 400]
    rng, runtime, n_refused = np.random.default_rng(0), edgefuse.load(edgefuse.fit(PLAIN)), 0
    for _ in range(FUZZ_ROUNDS):
        path.write_bytes(damaged := mutated(content, rng, pieces))
        try:
            assert np.isfinite(runtime.decide_batch(path).probabilities).all()
        except edgefuse.DataError:
            n_refused += 1
        try:
            for arrived in read_stream(io.BytesIO(damaged), CONFIG):
                for row in arrived:
                    assert isinstance(row, edgefuse.DataError) or runtime.decide(row).confidence > 0
        except edgefuse.DataError:
            n_refused += 1
    assert n_refused > 0
