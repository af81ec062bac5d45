"""Memory over a long run, sudden kills, and how time and memory grow with the rows."""

import time
import tracemalloc
from subprocess import PIPE, Popen

import numpy as np
import psutil
import soundfile

import edgefuse
from bench.common import duration, logits_problem, table
from edgefuse.field.log import AuditLog
from tests.field import sensors
from tests.field.kills import lost_after_kills
from tests.helpers import EDGEFUSE


def _soak(folder, artifact, data):
    process, log = psutil.Process(), AuditLog(folder / "soak.db", max_mb=64)
    rows = [
        {n: x[i] for s, (n, x) in enumerate(data.items()) if (i + 1) >> s & 1 or i % 2}
        for i in range(1000)
    ]
    with edgefuse.load(artifact, log=log) as runtime:
        for thousands in range(1, 1001):
            for row in rows:
                runtime.decide(row)
            if thousands in (100, 500, 1000):
                yield (
                    f"{1000 * thousands:,}",
                    f"{process.memory_info().rss / 2**20:.1f} MB",
                    f"{log.path.stat().st_size / 2**20:.0f} MB",
                )


def _recordings(folder):
    """Watch `run` from outside. One frame in four is new, and small models keep it short."""
    rng = np.random.default_rng(0)
    colours = rng.integers(256, size=(25_000, 3)).repeat(4, axis=0)
    sensors.write_video(folder / "v.mkv", (sensors.picture(c, (48, 64)) for c in colours), 30)
    with soundfile.SoundFile(folder / "s.wav", "w", 44_100, 1) as file:
        for _ in range(3600):
            file.write(rng.integers(-9000, 9000, 44_100, np.int16))
    heard = sensors.peak_signal(folder) | {"window": {"hop_s": 0.1}}
    signals = {"seen": sensors.colour_signal(folder), "heard": heard}
    artifact = sensors.fitted_on_outputs({"classes": ["a", "b"], "signals": signals})
    command = [*EDGEFUSE, "run", artifact.save(folder / "media.efz"), "--log", folder / "media.db"]
    for name, source, n_records in (
        ("100,000 frames", "frame=v.mkv", 100_000),
        ("An hour of sound", "audio=s.wav", 36_000),
    ):
        marks, sizes = (n_records // 10, n_records // 2, n_records * 99 // 100), []
        with Popen([*command, "--source", source], stdout=PIPE, cwd=folder) as child:
            for i, _ in enumerate(child.stdout):
                if i in marks:
                    sizes.append(f"{psutil.Process(child.pid).memory_info().rss / 2**20:.1f} MB")
        yield name, *sizes


def _growth(config, artifact):
    jobs = {
        "`evaluate`": lambda rows: edgefuse.evaluate(artifact, rows),
        "`fit`": lambda rows: edgefuse.fit(config, rows),
        "`decide_batch`": lambda rows: edgefuse.load(artifact).decide_batch(rows).actions,
    }
    for name, job in jobs.items():
        cells = []
        for n_rows in (100_000, 1_000_000):
            _, data, labels = logits_problem(n_rows, 4, 10, seed=4)
            rows, start = {**data, "label": labels}, time.perf_counter()
            job(rows)
            seconds = time.perf_counter() - start
            tracemalloc.start()
            job(rows)
            cells.append(
                f"{duration(seconds)}, {tracemalloc.get_traced_memory()[1] / 2**20:.0f} MB"
            )
            tracemalloc.stop()
        yield name, *cells


def run(folder):
    config, data, labels = logits_problem(2000, 4, 10)
    artifact = edgefuse.fit(config, {**data, "label": labels})
    table(
        "A soak with the log on, limited to 64 MB",
        ["Decisions", "Process", "Log"],
        _soak(folder, artifact, data),
    )
    table(
        "Memory of `run` on recordings, with the log on",
        ["", "A tenth of the way", "Half", "The end"],
        _recordings(folder),
    )
    returned, lost = lost_after_kills(
        artifact.save(folder / "a.efz"), folder / "kills.db", {"s0": [0.0] * 10}, 50
    )
    table("50 kills at random moments", ["Ids returned", "Lost"], [(f"{returned:,}", lost)])
    table(
        "Time and peak memory, beyond the data's own",
        ["", "100,000 rows", "1,000,000 rows"],
        _growth(config, artifact),
    )
