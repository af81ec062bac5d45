"""Input past a stated limit is refused quickly, in a process whose memory is capped."""

import json
import resource
import subprocess
import zipfile

import pytest

import edgefuse
from edgefuse import limits
from tests.helpers import EDGEFUSE, one_signal

CONFIG = "signals: {x: {kind: logits}}\nclasses: "


def capped(*arguments, stdin=None):
    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (400 << 20,) * 2)
        resource.setrlimit(resource.RLIMIT_CPU, (15,) * 2)

    command = [*EDGEFUSE, *map(str, arguments)]
    return subprocess.run(command, stdin=stdin, capture_output=True, text=True, preexec_fn=cap)


def refusal(*arguments):
    done = capped(*arguments)
    assert done.returncode == 2 and len(done.stderr) < 1000, done.stderr[-2000:]
    return done.stderr


def zeros_in_a_zip(path, member, n_bytes):
    with (
        zipfile.ZipFile(path, "a", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        archive.open(member, "w", force_zip64=True) as file,
    ):
        for _ in range((n_bytes >> 24) + 1):
            file.write(bytes(1 << 24))
    return path


@pytest.fixture
def artifact(tmp_path):
    return edgefuse.fit(one_signal("logits")).save(tmp_path / "a.efz")


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: CONFIG + str(list(range(limits.MAX_CLASSES + 1))), "give 2 to 100000"),
        (lambda: CONFIG + "[" * 100 + "]" * 100, "nested more than 32"),
        (lambda: CONFIG + "[" * 100_000, "nest"),
        (lambda: "#" * (limits.MAX_CONFIG_BYTES + 1), "limit of 8 MB"),
        (
            lambda: json.dumps({"classes": [0, 1], "signals": dict.fromkeys(range(65), "logits")}),
            "give 1 to 64",
        ),
        (
            lambda: (
                "a0: &a0 [x]\n"
                + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i}, ' * 9}]\n" for i in range(12))
            ),
            "aliases expand",
        ),
    ],
)
def test_configs(tmp_path, make, cause):
    (tmp_path / "c.yaml").write_text(make())
    assert cause in refusal("fit", tmp_path / "c.yaml", "-o", tmp_path / "a.efz")


def test_an_artifact_that_unpacks_past_the_limit(artifact):
    zeros_in_a_zip(artifact, "models/0/m.onnx", limits.MAX_ARTIFACT_BYTES)
    assert "the limit is 1024 MB" in refusal("inspect", artifact)


def test_arrays_that_unpack_past_the_limit(artifact, tmp_path):
    data = zeros_in_a_zip(tmp_path / "rows.npz", "x.npy", 1 << 30)
    assert "limit of 1024 MiB" in refusal("run", artifact, data)


def test_an_endless_line_or_deep_nesting_costs_only_itself(artifact, tmp_path):
    with open(tmp_path / "rows.jsonl", "wb") as file:
        file.write(b'{"x": [1, 0]}\n{"x": ' + b"[" * 1_000_000 + b'}\n{"x": "')
        file.seek(1 << 30)
        file.write(b'"}\n{"x": [0, 1]}\n')
    assert "limit of 32 levels" in refusal("run", artifact, tmp_path / "rows.jsonl")
    with open(tmp_path / "rows.jsonl", "rb") as file:
        first, deep, long, last = capped("run", artifact, stdin=file).stdout.splitlines()
    assert "32 levels" in deep and "32 MiB" in long
    assert [json.loads(line)["label"] for line in (first, last)] == ["a", "b"]


def test_a_line_of_ten_million_empty_lists(artifact, tmp_path):
    (path := tmp_path / "rows.jsonl").write_bytes(
        b'{"id": 1, "x": [' + b"[]," * (10 << 20) + b"[]]}"
    )
    edgefuse.load(artifact, log=tmp_path / "a.db").close()
    for command in (("run", artifact), ("feedback", tmp_path / "a.db")):
        assert "limit" in refusal(*command, path)
