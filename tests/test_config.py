import numpy as np
import pytest

import edgefuse
from edgefuse.config.loading import load_config
from edgefuse.models.places import check_places
from tests.helpers import FUZZ_ROUNDS, mutated

GOOD = """\
classes: [empty, person, pet]
signals:
  radar: {kind: logits, classes: [pet, person, empty]}
  sonar: {kind: scores, missing_value: -1, range: [0, 400], quality: 0.5}
  room: {kind: category, max_age_s: 300}
  hour: {kind: category, period: 24, context: true}
fusion: {cap: 0.999, min_signals: 1}
decision: {costs: {ask: 1, mistakes: {person: {empty: 50}}}, block_below: 0.4}
"""


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "door.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_config(path, check_places)[0]

    return read


@pytest.mark.parametrize(
    ("old", "new", "parts"),
    [
        ("max_age_s", "max_age", ["signals.room.max_age", "Did you mean 'max_age_s'", "period"]),
        ("logits", "logit", ["signals.radar.kind", "probabilities, scores"]),
        ("kind: logits, ", "", ["signals.radar.kind", "required", "embedding"]),
        ("0.999", "high", ["fusion.cap", "a finite number"]),
        ("[pet, person", "[cat, person", ["signals.radar.classes", "'cat'", "empty, person, pet"]),
        ("ask: 1", "ask: -1", ["decision.costs", "negative"]),
        ("block_below", "threshold", ["threshold and costs", "keep one"]),
        ("0.4}", "0.9995}", ["decision.block_below", "above the cap"]),
        ("hour:", "room:", ["line 6", "'room' is given twice"]),
        ("hour:", "label:", ["'label' is reserved"]),
        ("quality: 0.5", "model: m.onnx, place: [gpus]", ["sonar.place", "Did you mean 'gpu'"]),
        ("quality: 0.5", "threads: 2", ["sonar.threads", "has a `model`"]),
        ("pet]\n", "pet\n", ["not valid YAML", "line"]),
    ],
)
def test_a_mistake_names_the_file_the_key_and_the_choices(read, old, new, parts):
    with pytest.raises(edgefuse.ConfigError) as caught:
        read(GOOD.replace(old, new, 1))
    assert [part for part in ("door.yaml", *parts) if part not in str(caught.value)] == []


def test_class_names_stay_text(read):
    config = read("classes: [no, on, 007, 1.0, null]\nunknown: no\nsignals: {x: {kind: logits}}")
    assert (config.classes, config.unknown) == (("no", "on", "007", "1.0", "null"), "no")


def test_classes_from_a_text_file(read, tmp_path):
    (tmp_path / "names.txt").write_bytes("\ufeffcat\r\n\r\n sea lion \r\n".encode())
    assert read("classes: names.txt\nsignals: {x: {kind: logits}}").classes == ("cat", "sea lion")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_as_windows_saves_it(read, encoding):
    assert read(GOOD.replace("\n", "\r\n").encode(encoding)) == read(GOOD)


def test_a_python_tag_runs_nothing(read, tmp_path):
    with pytest.raises(edgefuse.ConfigError):
        read(f"classes: !!python/object/apply:os.mkdir ['{tmp_path}/made']\nsignals: {{}}")
    assert not (tmp_path / "made").exists()


def test_any_damage_is_refused_or_still_decides(read):
    rng, n_read = np.random.default_rng(0), 0
    pieces = [b"[", b"{", b"&a ", b"*a", b"\n", b"1e999", b"~", b"<<: ", b"\xff", b"-1", b"? "]
    for _ in range(FUZZ_ROUNDS):
        try:
            artifact = edgefuse.fit(read(mutated(GOOD.encode(), rng, pieces)))
        except edgefuse.EdgefuseError:
            continue
        n_read += 1
        assert edgefuse.load(artifact).decide({}).probabilities.sum() == pytest.approx(1)
    assert 0 < n_read < FUZZ_ROUNDS
