"""What decisions remember is the same through every interface, and stays at its own site."""

import json
import sqlite3
import sys
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import edgefuse
from edgefuse.cli import cli
from edgefuse.runtime.latest import Latest
from tests.field.sensors import Rig
from tests.helpers import problem, row_of, runtime_of
from tests.runtime.test_one_path import Trickle, as_json

N_CLASSES = 4


def scene(n_rows, seed, multi_label=False):
    """Return rows of three signals, a second apart, whose class lasts for a few rows."""
    rng = np.random.default_rng(seed)
    label = rng.integers(N_CLASSES, size=n_rows // 4).repeat(4)
    truth = np.eye(N_CLASSES)[label]
    rows = {f"s{i}": rng.normal(4 * truth - 2, 1.3).astype(np.float32) for i in range(3)}
    return rows | {"time": np.arange(n_rows, dtype=float), "label": truth if multi_label else label}


def fitted(folder, multi_label=False, history=True, **keys):
    signals = {f"s{i}": {"kind": "logits", "cost": {"ms": 10**i}} for i in range(3)}
    signals |= {"past": {"kind": "history", "half_life_s": 4}} if history else {}
    config = {"classes": list("abcd"), "signals": signals, "multi_label": multi_label, **keys}
    return edgefuse.fit(config, scene(800, 0, multi_label)).save(folder / "a.efz")


def ran(*arguments, stdin=None):
    done = CliRunner().invoke(cli, ["run", *map(str, arguments)], input=stdin)
    assert done.exit_code == 0, (done.output, done.exception)
    return list(map(json.loads, done.stdout.splitlines()))


def logged(path):
    columns = "site, label, action, reason, missing, extras, length(outputs)"
    return sqlite3.connect(path).execute(f"SELECT {columns} FROM decisions").fetchall()


@pytest.mark.parametrize("early_exit", [None, 0.05])
@pytest.mark.parametrize("multi_label", [False, True])
def test_every_interface_agrees_with_the_watch_history_and_sites(
    multi_label, early_exit, tmp_path, monkeypatch
):
    path, n_rows = fitted(tmp_path, multi_label, fusion={"early_exit": early_exit}), 600
    columns = scene(n_rows, 1)
    del columns["label"]
    columns["site"] = np.array(["front", "yard"])[np.arange(n_rows) % 2]
    columns["s0"][1::2] = columns["s0"][1]  # frozen, in the yard alone
    columns["s2"][::7] = np.nan
    rows = [row_of(columns, i) for i in range(n_rows)]
    text = "".join(as_json(row) + "\n" for row in rows)
    (tmp_path / "rows.jsonl").write_text(text)

    with edgefuse.load(path, log=tmp_path / "rows.db") as runtime:
        decisions = [runtime.decide(row) for row in rows]
        assert (set(runtime.health_at("yard")), runtime.health_at("front")) == ({"s0"}, {})
    assert sum("past" not in d.missing for d in decisions) == n_rows - 2
    expected = [{key: x for key, x in d.to_dict().items() if key != "id"} for d in decisions]
    with edgefuse.load(path, log=tmp_path / "batch.db") as runtime:
        runtime.decide_batch(columns)
    assert logged(tmp_path / "batch.db") == logged(tmp_path / "rows.db")

    def in_pieces():
        runtime = edgefuse.load(path)
        for some in np.split(np.arange(n_rows), [1, 18, 19, 200, 431]):
            piece = {name: column[some] for name, column in columns.items()}
            yield from runtime.decide_batch(piece, live=True).records()

    def streamed():
        runtime = edgefuse.load(path)
        config, now = runtime.artifact.config, {}
        sites = {s: Latest(config, runtime.signals, lambda: now["s"]) for s in ("front", "yard")}
        for row in rows:
            now["s"] = row["time"]
            for name in ("s0", "s1", "s2"):
                sites[row["site"]].update(name, row[name])
            yield runtime.decide_latest(sites[row["site"]], row["site"]).to_dict()

    def served():
        rig = Rig(edgefuse.load(path), monkeypatch=monkeypatch)
        for row in rows:
            rig.now_s = row["time"]
            message = as_json({name: x for name, x in row.items() if name != "time"})
            (record,) = (x for x in rig.say("readings", message.encode()) if "action" in x)
            yield {key: x for key, x in record.items() if key != "time"}

    for how, found in {
        "a batch": edgefuse.load(path).decide_batch(columns).records(),
        "live batches": in_pieces(),
        "the latest readings": streamed(),
        "a file": ran(path, tmp_path / "rows.jsonl"),
        "a pipe": ran(path, stdin=text),
        "a pipe, line by line": ran(path, stdin=Trickle(text.encode())),
        "messages": served(),
    }.items():
        for row, (one, other) in enumerate(zip(expected, found, strict=True)):
            close = {"confidence": pytest.approx(one["confidence"], abs=1e-4)}
            assert other == one | close, (how, row)


def test_each_site_has_its_own_past(tmp_path):
    runtime, sure, neutral = edgefuse.load(fitted(tmp_path)), [6, -2, -2, -2], [0, 0, 0, 0]
    for time_s in range(10):
        runtime.decide({"s0": sure, "time": time_s}, site="front")
    at_garage = runtime.decide({"s0": neutral, "time": 10}, site="garage")
    assert (at_garage.action, at_garage.missing["past"]) == ("ask", "absent")
    assert runtime.decide({"s0": neutral, "time": 10}, site="front").contributions["past"] > 0


def test_a_file_with_no_time_is_watched_like_a_pipe(tmp_path):
    path, columns = fitted(tmp_path, history=False), scene(1000, 1)
    rows = {"s0": columns["s0"], "s1": np.tile(np.float32([7, -3, -3, -3]), (1000, 1))}
    np.savez(tmp_path / "rows.npz", **rows)
    text = "".join(as_json(row_of(rows, i)) + "\n" for i in range(1000))
    from_file, from_pipe = ran(path, tmp_path / "rows.npz"), ran(path, stdin=text)
    assert [r["action"] for r in from_file] == [r["action"] for r in from_pipe]
    assert "frozen" in from_file[-1]["missing"]["s1"]
    assert not edgefuse.load(path).decide_batch(rows).health  # its rows may be in any order


@pytest.mark.parametrize(
    ("key", "given", "meant"),
    [
        ("task", 0, "0"),
        ("task", 0.0, "0"),
        ("site", 1.0, "1"),
        ("site", "A ", "A"),
        ("site", 0, "0"),
    ],
)
def test_a_site_or_task_means_the_same_in_a_row_a_keyword_and_a_batch(key, given, meant):
    config, data = problem()
    config["decision"] = {"threshold": 0.5, "tasks": {"0": {"checks": ["closed"]}}}
    artifact, row = edgefuse.fit(config, data), row_of(data, 0)
    runtime, columns = edgefuse.load(artifact), {name: x[None] for name, x in row.items()}
    for record in (
        runtime.decide(row | {key: given}).to_dict(),
        runtime.decide(row, **{key: given}).to_dict(),
        edgefuse.load(artifact, **{key: given}).decide(row).to_dict(),
        *runtime.decide_batch(columns | {key: [given]}).records(),
        *runtime.decide_batch(columns, **{key: given}).records(),
    ):
        assert (record[key], record["action"] == "block") == (meant, key == "task")


def test_a_seed_repeats_the_spot_checks_in_rows_and_batches():
    config, data = problem(strength=4)
    artifact = edgefuse.fit(config | {"decision": {"spot_check": 0.3}}, data)
    runtime = edgefuse.load(artifact, seed=7, watch=False)
    reasons = [runtime.decide(row_of(data, i)).reason for i in range(600)]
    assert 100 < reasons.count("spot check") < 220
    assert reasons == list(edgefuse.load(artifact, seed=7).decide_batch(data).reasons)
    assert reasons != list(edgefuse.load(artifact, seed=8).decide_batch(data).reasons)


def functions_run(work):
    found, package = set(), str(Path(edgefuse.__file__).parent)

    def note(frame, event, _):
        code = frame.f_code
        if event == "call" and code.co_filename.startswith(package) and code.co_name[0] != "<":
            found.add(code)

    sys.setprofile(note)
    try:
        work()
    finally:
        sys.setprofile(None)
    return found


@pytest.mark.parametrize("multi_label", [False, True])
def test_a_batch_runs_the_functions_that_a_row_runs(multi_label):
    config, data = problem()
    if multi_label:
        config["multi_label"], data["label"] = True, np.eye(4)[data["label"]]
    runtime, row = runtime_of(config, data, watch=False), row_of(data, 0)
    runtime.decide(row)
    by_row = functions_run(lambda: runtime.decide(row).to_dict())
    by_batch = functions_run(lambda: list(runtime.decide_batch(data).records()))
    assert len(by_row & by_batch) >= 0.8 * len(by_row)
