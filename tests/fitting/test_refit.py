"""Changing one part and keeping the rest."""

from pathlib import Path

import numpy as np
import pytest
import yaml

import edgefuse
from tests.field.helpers import everyone, live
from tests.fitting.test_evidence import PEOPLE, door, faces
from tests.helpers import cli, loss_on, problem
from tests.model_makers import onnx_dense

NAMES = [*PEOPLE, "stranger"]


def callers(n_rows, seed, guest=None):
    """The guest, if there is one, has the face 7."""
    people = np.random.default_rng(seed).choice([0, 1, 2, 3, 4] + [7] * bool(guest), n_rows)
    labels = np.array([*NAMES, "", "", guest])[people].astype(str)
    people = np.where(people == 4, 100 + seed * 300 + np.arange(n_rows), people)
    return {"face": faces(people, seed + 50, 0.6), "label": labels}


def lets_in(artifact, person, name):
    batch = edgefuse.load(artifact, watch=False).decide_batch(
        {"face": faces([person] * 200, 99, 0.6)}
    )
    return ((batch.labels == name) & (batch.actions == "act")).mean()


@pytest.fixture
def plant(tmp_path):
    """Three models, of which `s2` is then replaced; rows; and an artifact with a drifted site."""
    config, data = problem(600)
    for name, signal in config["signals"].items():
        signal["model"] = str(onnx_dense(tmp_path / f"{name}.onnx", np.eye(4)))
    old = edgefuse.fit(config, data)
    config["signals"]["s2"]["model"] = str(onnx_dense(tmp_path / "new.onnx", 2 * np.eye(4)))
    return config, old


def test_a_log_still_trains_the_unchanged_signals(plant, tmp_path):
    (config, old), log = plant, tmp_path / "a.db"
    live(old, log, problem(1500, seed=1)[1], everyone)
    few, test = problem(60, seed=2)[1], problem(5000, seed=3)[1]
    with pytest.warns(edgefuse.FitWarning) as said:
        new = edgefuse.fit(config, log, few, from_=old)
    assert "1,500 rows train every signal but 's2'" in " ".join(str(w.message) for w in said)
    assert new.report.signal_rows == {"s0": 1560, "s1": 1560, "s2": 60}
    assert loss_on(edgefuse.load(new), test) < loss_on(
        edgefuse.load(edgefuse.fit(config, few)), test
    )
    assert new.baseline["s2"][0] == 0  # or the monitor would expect it to be missing
    with pytest.raises(edgefuse.DataError, match="new labelled rows beside the log"):
        edgefuse.fit(config, log)


def test_corrections_are_refitted_or_named_as_lost(plant, tmp_path):
    config, old = plant

    def at(site, n_rows, seed):
        data = problem(n_rows, seed=seed)[1]
        return data | {"label": (data["label"] + (site != "")) % 4, "site": [site] * n_rows}

    old = edgefuse.recalibrate(old, at("barn", 300, 1), at("shed", 300, 2)).artifact
    live(old, tmp_path / "barn.db", at("barn", 300, 3), everyone)
    new = edgefuse.fit(config, at("", 2000, 4), tmp_path / "barn.db", from_=old)
    assert [c.site for c in old.corrections] == ["barn", "shed"] and new.sites == ("barn",)
    assert "site shed, task (any) is lost" in new.report.warnings[0]
    test = at("barn", 2000, 5)
    assert (edgefuse.load(new).decide_batch(test).label_indexes == test["label"]).mean() > 0.75


def test_a_log_gives_the_prior_beside_a_file_of_picked_rows(tmp_path):
    def parts(n_rows, share, seed):
        rng = np.random.default_rng(seed)
        label = (rng.random(n_rows) < share).astype(int)
        return {n: 2 * label + rng.standard_normal(n_rows) for n in "xy"} | {"label": label}

    config = {"classes": ["good", "defect"], "signals": {"x": {"kind": "scores"}}}
    logged = {name: x for name, x in parts(3000, 0.02, 0).items() if name != "y"}
    live(edgefuse.fit(config), tmp_path / "a.db", logged, everyone)
    config["signals"]["y"] = {"kind": "scores"}
    runtime = edgefuse.load(edgefuse.fit(config, [tmp_path / "a.db", parts(400, 0.5, 1)]))
    found = runtime.decide_batch(parts(20_000, 0.02, 2)).probabilities
    assert found[:, 1].mean() == pytest.approx(0.02, abs=0.008)


def test_enrolled_people_stay_and_removed_ones_stay_out(tmp_path):
    config, path = door(tmp_path), tmp_path / "door.efz"
    config["signals"]["face"]["gallery"] = "faces.npz"
    (tmp_path / "door.yaml").write_text(yaml.safe_dump(config | {"prior": [0.2] * 5}))
    np.savez(tmp_path / "fit.npz", **callers(300, 0))
    arguments = tmp_path / "door.yaml", tmp_path / "fit.npz"
    first = edgefuse.fit(*arguments)
    edgefuse.enroll(first, "guest", {"face": faces([7] * 4, 1, 0.6)}).save(path)
    before = edgefuse.enroll(path, "ada", remove=True).save(path).read_bytes()
    with pytest.raises(edgefuse.ArtifactError, match=r"'ada', 'guest'.*--from"):
        first.save(path)
    assert "--from" in cli("fit", *arguments, "-o", path, status=2).stderr
    assert path.read_bytes() == before
    said = cli("fit", *arguments, "--from", path, "-o", path).stderr
    assert "'ada' stay removed" in said and "their class has been removed" in said
    for artifact in (path, edgefuse.fit(*arguments, callers(100, 1, "guest"), from_=path)):
        assert edgefuse.load(artifact).classes == ("bo", "cy", "di", "stranger", "guest")
        assert min(lets_in(artifact, 7, "guest"), lets_in(artifact, 1, "bo")) > 0.8


def test_a_version_1_artifact_knows_who_may_have_been_enrolled():
    files = (Path(__file__).parents[1] / "formats/v1").glob("*.efz")
    found = [
        one for one in map(edgefuse.Artifact.read, files) if one.galleries and one.enrolled_from
    ]
    assert found and all(one.config.classes[-1] in one.enrolled for one in found)


def test_people_who_cannot_be_kept_are_named(tmp_path):
    config, data = door(tmp_path), callers(300, 0)
    old = edgefuse.enroll(edgefuse.fit(config, data), "guest", {"face": faces([7] * 4, 1)})
    path = old.save(tmp_path / "door.efz")
    config["signals"]["face"]["model"] = onnx_dense(tmp_path / "m.onnx", np.eye(32, 40))
    new = edgefuse.fit(config, callers(300, 1, "guest"), from_=path)
    assert "Enrol them again" in new.report.warnings[0] and "'guest'" in new.report.warnings[1]
    assert list(edgefuse.load(new.save(path)).classes) == NAMES


def test_rows_from_before_an_enrolment_keep_their_signal(tmp_path):
    config, log = door(tmp_path), tmp_path / "a.db"
    first = edgefuse.fit(config, callers(300, 0))
    live(first, log, callers(400, 1), everyone)
    grown = edgefuse.enroll(first, "guest", {"face": faces([7] * 4, 1, 0.6)})
    live(grown, log, callers(30, 2, "guest"), everyone)
    new, corrected = edgefuse.fit(config, log, from_=grown), edgefuse.recalibrate(grown, log)
    assert new.report.signal_rows == {"face": 430} and corrected.outcomes[0].n_rows == 430
    assert min(lets_in(new, 7, "guest"), lets_in(corrected, 7, "guest")) > 0.8


def test_a_refit_runs_only_the_new_model(plant, tmp_path):
    (config, _), data, cache = plant, problem(200)[1], tmp_path / "cache"

    def fitted(**options):
        steps = set()
        artifact = edgefuse.fit(config, data, progress=lambda step, _: steps.add(step), **options)
        return artifact.id, sorted(step[-2:] for step in steps if step.startswith("running"))

    plain = fitted()
    assert fitted(cache_dir=cache) == plain and fitted(cache_dir=cache) == (plain[0], [])
    onnx_dense(tmp_path / "s1.onnx", 3 * np.eye(4))
    assert fitted(cache_dir=cache) == (fitted()[0], ["s1"])
    data["s0"][5, 1] += 1
    assert fitted(cache_dir=cache)[1] == ["s0"]
    for file in (cache / "outputs").iterdir():
        file.write_bytes(file.read_bytes()[:-9])
    assert fitted(cache_dir=cache) == fitted()


def test_the_cache_follows_what_named_files_hold(plant, tmp_path):
    (config, _), data = plant, problem(30)[1]
    config["signals"] = {"s0": config["signals"]["s0"]}
    for i, x in enumerate(data["s0"]):
        np.save(tmp_path / f"{i}.npy", x)
    lines = [f"{i}.npy,c{k}\n" for i, k in enumerate(data["label"])]
    (path := tmp_path / "rows.csv").write_text("s0,label\n" + "".join(lines))
    before = edgefuse.fit(config, path, cache_dir=tmp_path).id
    np.save(tmp_path / "3.npy", -data["s0"][3])
    assert (
        edgefuse.fit(config, path, cache_dir=tmp_path).id == edgefuse.fit(config, path).id != before
    )


def test_rows_that_cannot_be_used_are_counted(tmp_path):
    config, data = problem(300, 2)
    config["signals"]["s0"]["range"] = [-50, 50]
    data["s0"][7:10], data["label"] = 99, np.where(np.arange(300) < 280, data["label"], np.nan)
    data["s0"][:2] = data["s1"][:2] = np.nan
    np.savez(path := tmp_path / "a.npz", **data)
    live(edgefuse.fit(config), tmp_path / "a.db", problem(20, 2)[1], lambda *_: False)
    said = " ".join(edgefuse.fit(config, path, tmp_path / "a.db").report.warnings)
    assert "row 8 and 2 more are not used to fit the signal 's0': out of range" in said
    assert "20 of 300 rows have no label" in said and "2 of 300 rows have no usable signal" in said
    assert "a.db has no labelled rows" in said
    with pytest.raises(edgefuse.DataError, match="given twice"):
        edgefuse.fit(config, path, str(path))


def test_history_is_fitted_afresh_and_does_not_pass_for_repeated_rows():
    config, rows = problem(300, 1)
    config["signals"]["past"], config["decision"] = {"kind": "history"}, {"max_error": 0.2}
    rows["time"] = 60.0 * np.arange(300)
    old = edgefuse.fit(config, rows)
    new = edgefuse.fit(config, rows, from_=old)
    assert new.config.signals["past"].half_life_s >= 60
    assert "repeat each other" not in new.rules[""].summary
