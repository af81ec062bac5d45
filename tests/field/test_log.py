import csv
import json
import sqlite3
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest

import edgefuse
from edgefuse.field.log import AuditLog
from tests.field.helpers import live, rows_of
from tests.field.kills import lost_after_kills
from tests.helpers import cli, one_signal, problem, row_of, runtime_of


def test_a_row_holds_the_decision_and_the_outputs(fitted, log):
    with edgefuse.load(fitted, log=log, site="dock") as runtime:
        decision = runtime.decide({"s0": [1, 2, 3, 4], "s1": [1, 1, 1, np.inf]}, task="sort")
    (row,) = rows_of(log)
    assert (row["id"], row["site"], row["task"]) == (decision.id, "dock", "sort")
    assert (row["label"], row["action"]) == (decision.label, decision.action)
    assert (row["confidence"], row["artifact"]) == (decision.confidence, runtime.artifact.id)
    assert json.loads(row["missing"]) == {"s1": "not finite", "s2": "absent"}
    assert np.frombuffer(row["outputs"], "<f4").tolist() == [1, 2, 3, 4]
    assert abs(row["time"] - time.time()) < 60 and row["outcome"] is None


def test_rows_and_batches_log_the_same_in_a_private_file(log, tmp_path):
    config, data = problem(300)
    config["signals"]["room"] = {"kind": "category"}
    data |= {"room": data["label"] % 2, "s1.quality": np.tile([1, 0.5, 0], 100)}
    data["s0"][::4] = np.nan
    artifact = edgefuse.fit(config, data)
    with edgefuse.load(artifact, log=log) as runtime:
        ids = [runtime.decide(row_of(data, i)).id for i in range(300)]
        assert [*ids, *runtime.decide_batch(data).ids] == list(range(1, 601))
        assert {file.stat().st_mode & 0o777 for file in tmp_path.iterdir()} == {0o600}
    rows = rows_of(log, "label, action, reason, review, missing, outputs")
    assert rows[:300] == rows[300:]


def test_no_embedding_is_stored(log, tmp_path):
    gallery = np.random.default_rng(0).normal(size=(2, 32)).astype(np.float32)
    np.savez(tmp_path / "g.npz", x=gallery, label=[0, 1])
    voice = gallery[0] + np.float32(0.1)
    with runtime_of(one_signal("embedding", gallery=tmp_path / "g.npz"), log=log) as runtime:
        runtime.decide({"x": voice})
        enrolled = runtime.artifact.galleries["x"].vectors[0]
    assert len(rows_of(log)[0]["outputs"]) == 2 * 4
    for secret in (voice[:2].tobytes(), enrolled[:2].tobytes(), f"{enrolled[0]:.5f}"[:-1].encode()):
        assert secret not in log.read_bytes()


def test_many_classes_keep_their_top_few_and_can_still_be_fitted_on(log):
    config, data = problem(400, 1, 300, strength=4)
    live(edgefuse.fit(config), log, data)
    assert {len(row["outputs"]) for row in rows_of(log)} == {4 * 33}
    from_log, direct = (edgefuse.fit(config, source) for source in (log, data))
    accuracies = [one.report.summary[-1].accuracy_after for one in (from_log, direct)]
    assert accuracies[0] == pytest.approx(accuracies[1], abs=0.02)


def test_threads_and_two_runtimes_share_a_log(fitted, log):
    runtimes = [edgefuse.load(fitted, log=log) for _ in range(2)]
    with ThreadPoolExecutor(4) as pool:
        ids = pool.map(lambda i: runtimes[i % 2].decide({"s0": [i, 0, 0, 0]}).id, range(400))
        outputs = dict(zip(ids, range(400), strict=True))
    assert outputs == {r["id"]: np.frombuffer(r["outputs"], "<f4")[0] for r in rows_of(log)}


def test_kills_lose_no_returned_decision(fitted, log):
    returned, lost = lost_after_kills(fitted, log, {"s0": [0.0] * 4}, 8)
    assert returned >= 8 and lost == 0


def test_the_size_limit_spares_reviewed_rows_and_never_reuses_an_id(fitted, log):
    first = live(fitted, log, problem(200, seed=1)[1])
    with edgefuse.load(fitted, log=AuditLog(log, max_mb=1)) as runtime:
        for seed in range(15):
            last = runtime.decide_batch(problem(2000, seed=seed)[1])
    kept = {row["id"] for row in rows_of(log, "id")}
    assert log.stat().st_size < 1.6 * 2**20 and len(kept) < 15_000
    assert kept & set(first.ids) == set(first.ids[first.actions == "ask"])
    assert set(last.ids) <= kept and max(kept) == 30_200


def test_the_age_limit(fitted, log):
    live(fitted, log, problem(100)[1])
    with closing(sqlite3.connect(log)) as connection, connection:
        connection.execute("UPDATE decisions SET time = time - 3 * 86400 WHERE id <= 60")
    with edgefuse.load(fitted, log=AuditLog(log, max_days=2)) as runtime:
        runtime.decide({})
    assert [row["id"] for row in rows_of(log)] == list(range(61, 102))


def test_a_full_disk_is_reported_and_decisions_go_on(fitted, log):
    code = f"""import edgefuse, resource
runtime = edgefuse.load({str(fitted)!r}, log={str(log)!r})
resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, -1))
ids = [runtime.decide({{"s0": [9, 0, 0, 0]}}).id for _ in range(1000)]
resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))
print(ids.count(None), runtime.decide({{}}).id)"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    n_lost, last = map(int, done.stdout.split())
    assert 0 < n_lost < 1000 and last == len(rows_of(log)) == 1001 - n_lost
    assert done.stderr.count("cannot write the audit log") == 1
    assert f"{n_lost} decisions were not logged" in done.stderr


@pytest.mark.parametrize("content", [b"notes, not a log" * 100, None])
def test_another_file_is_left_alone(fitted, log, content):
    if content:
        log.write_bytes(content)
    else:
        with closing(sqlite3.connect(log)) as connection:
            connection.execute("CREATE TABLE mine (x)")
    before = log.read_bytes()
    with pytest.raises(edgefuse.LogError, match="audit log"):
        edgefuse.load(fitted, log=log)
    assert log.read_bytes() == before


def test_a_newer_log_is_refused(fitted, log):
    edgefuse.load(fitted, log=log).close()
    with closing(sqlite3.connect(log)) as connection:
        connection.execute("PRAGMA user_version = 99")
    for use in (edgefuse.monitor, lambda log: edgefuse.load(fitted, log=log)):
        with pytest.raises(edgefuse.LogError, match="Upgrade edgefuse"):
            use(log)


def test_the_export_is_safe_in_a_spreadsheet(log, tmp_path):
    with runtime_of(one_signal("logits", ["=1+1", "b"]), log=log) as runtime:
        runtime.decide({"x": [2.5, 0]}, site="@SUM(A1)", task="'); DROP TABLE decisions; --")
    cli("export", log, "-o", tmp_path / "out.csv")
    (row,) = csv.DictReader((tmp_path / "out.csv").read_text("utf-8-sig").splitlines())
    assert (row["label"], row["site"]) == ("'=1+1", "'@SUM(A1)")
    assert "DROP TABLE" in row["task"] and json.loads(row["outputs"]) == {"x": [2.5, 0]}
    assert (tmp_path / "out.csv").stat().st_mode & 0o777 == 0o600
    assert "would be overwritten" in cli("export", log, "-o", log, status=2).stderr


def test_a_log_in_a_read_only_folder_can_be_read(fitted, log, monkeypatch):
    live(fitted, log, problem(50)[1], lambda asked, right: asked & False)
    monkeypatch.setattr("os.access", lambda *_: False)  # root may write anywhere
    assert edgefuse.monitor(log).sites["default"].counts["decisions"] == 50
    assert list(log.parent.iterdir()) == [log]


def test_no_command_writes_over_a_log(fitted, log):
    edgefuse.load(fitted, log=log).close()
    assert "is an audit log" in cli("profile", fitted, "-o", log, status=2).stderr
