"""The review page in a real browser, and who may use its server."""

import json
import os
import subprocess
import threading
import urllib.request
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
from playwright.sync_api import expect

import edgefuse
from edgefuse.field.log.feedback import ANSWERED, Outcome, record_outcomes
from edgefuse.field.review.app import make_app
from edgefuse.field.review.gain import refit_gain
from edgefuse.field.review.store import MediaStore, media_of
from tests.field.helpers import everyone, live, nobody, rows_of
from tests.field.review_page import outcomes, shows
from tests.helpers import EDGEFUSE, cli, one_signal, problem, runtime_of

SECRET = "correct horse battery"


def test_a_key_or_a_tap_answers_and_can_be_undone(asked, served, page):
    page.goto(served(asked))
    shows(page, 3)
    expect(page.locator("#media img")).to_have_js_property("naturalWidth", 8)
    expect(page.locator("#signals")).to_have_text("xdog95%")
    page.keyboard.press("2")
    shows(page, 2)
    page.get_by_role("button", name="dog").dblclick()
    shows(page, 1)
    expect(page.locator("#counts")).to_have_text("1 open · 2 labelled")
    assert outcomes(asked) == [(None, None), ("corrected", "dog"), ("confirmed", "dog")]
    page.keyboard.press("s")
    expect(page.locator("#done")).to_be_visible()
    expect(page.locator("#undo")).to_be_enabled()
    for id in (1, 2):
        page.keyboard.press("u")
        shows(page, id)
    assert outcomes(asked) == [(None, None), (None, None), ("confirmed", "dog")]


def test_it_fits_a_phone_and_names_stay_text(log, served, page):
    names = ["<img src=x onerror=alert(1)>", "<script>alert(2)</script>", "w" * 90]
    config = {"classes": names, "signals": {names[0]: "logits", "room": "category"}}
    with runtime_of(config, log=log) as runtime:
        runtime.decide({names[0]: [1, 0, 0], "room": names[1]}, site=names[0])
    page.set_viewport_size({"width": 360, "height": 640})
    page.goto(served(log))
    expect(page.locator("#choices span")).to_have_text(names)
    expect(page.locator("#signals")).to_contain_text(f"Read {names[1]}")
    assert page.locator("main img, main script").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    assert min(one.bounding_box()["height"] for one in page.locator("#choices button").all()) >= 44


@pytest.mark.parametrize("multi_label", [False, True])
def test_one_of_many_classes_is_typed(log, served, page, multi_label):
    config = one_signal("logits", [f"bird {k}" for k in range(12)]) | {"multi_label": multi_label}
    with runtime_of(config, log=log) as runtime:
        runtime.decide({"x": 0.5 - np.arange(12.0)})
    page.goto(served(log))
    page.get_by_label("Another class").fill("Bird 11")
    page.keyboard.press("Enter")
    if multi_label:
        page.keyboard.press("1")
        page.keyboard.press("2")
        page.keyboard.press("Enter")
    expect(page.locator("#done")).to_be_visible()
    marks = json.dumps(["bird 1", "bird 11"])  # so the two that were never shown are false
    assert outcomes(log) == [("corrected", marks if multi_label else "bird 11")]


def test_another_site_in_the_browser_can_neither_read_nor_post(asked, served, page):
    class Other(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.end_headers()

    attempts = """async (url) => {
        const body = '{"label": "cat"}', headers = {"Content-Type": "application/json"};
        const image = Object.assign(new Image(), {src: url + "api/media/1?reading=frame"});
        const tries = await Promise.allSettled([
            fetch(url + "api/questions"),
            fetch(url + "api/answers/1", {method: "PUT", headers, body}),
            fetch(url + "api/answers/1", {method: "POST", mode: "no-cors", body}),
            image.decode(),
        ]);
        return tries.map((one) => one.status);
    }"""
    url = served(asked)
    with HTTPServer(("127.0.0.1", 0), Other) as other:
        threading.Thread(target=other.serve_forever, args=[0.01], daemon=True).start()
        page.goto(f"http://127.0.0.1:{other.server_port}/")
        assert page.evaluate(attempts, url) == ["rejected"] * 4
        page.set_content(f'<iframe src="{url}"></iframe>')
        assert page.frames[1].locator("#question").count() == 0
        other.shutdown()
    assert outcomes(asked) == [(None, None)] * 3


@pytest.mark.parametrize(
    "headers",
    [{"Host": "rebound.test"}, {"Origin": "http://localhost:81"}, {"Sec-Fetch-Site": "same-site"}],
)
def test_the_server_itself_refuses_other_sites(asked, headers):
    client = make_app(asked).test_client()
    for path in ("questions", "questions/1", "gain", "media/1?reading=frame"):
        with client.get(f"/api/{path}") as own:
            assert own.status_code == 200
        assert client.get(f"/api/{path}", headers=headers).status_code == 403
    assert client.put("/api/answers/1", json={"label": "cat"}, headers=headers).status_code == 403


def test_a_secret_is_asked_for(asked, served, page):
    client = make_app(asked, secret=SECRET).test_client()
    for wrong in ({}, {"Authorization": "Bearer é"}):
        assert client.get("/api/media/1?reading=frame", headers=wrong).status_code == 401
    page.goto(served(asked, secret=SECRET))
    page.get_by_label("secret").fill("a guess")
    expect(page.locator("#problem")).to_be_hidden()
    page.keyboard.press("Enter")
    expect(page.locator("#problem")).to_have_text("That is not the secret.")
    page.get_by_label("secret").fill(SECRET)
    page.keyboard.press("Enter")
    shows(page, 3)
    expect(page.locator("#media img")).to_have_js_property("naturalWidth", 8)
    expect(page.locator("#problem")).to_be_hidden()


def test_the_command_listens_on_loopback_and_elsewhere_needs_a_secret(asked, monkeypatch):
    monkeypatch.delenv("EDGEFUSE_REVIEW_SECRET", raising=False)
    assert "needs a secret" in cli("review", asked, "--host", "0.0.0.0", status=2).stderr
    with subprocess.Popen([*EDGEFUSE, "review", asked, "--port=0"], stdout=subprocess.PIPE) as run:
        try:
            url = run.stdout.readline().decode().strip()
            assert url.startswith("http://127.0.0.1:")
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
                url + "api/questions"
            ) as response:
                assert json.load(response)["n_open"] == 3
        finally:
            run.terminate()


@pytest.mark.parametrize(
    ("id", "given", "cause"),
    [
        (1, {"label": "cow"}, "not a class"),
        (1, {}, "needs the true label"),
        (1, ["cat"], "expected"),
        (9, {"label": "cat"}, "no decision"),
        (10**30, {"label": "cat"}, "not the id"),
        (1, {"label": "cat", "enrol": True}, "--artifact"),
    ],
)
def test_a_wrong_answer_changes_nothing(asked, id, given, cause):
    response = make_app(asked).test_client().put(f"/api/answers/{id}", json=given)
    assert response.status_code == 400 and cause in response.json["error"]
    assert outcomes(asked) == [(None, None)] * 3


def test_the_gain_foretells_the_refit(log, served, page):
    config, data = problem(600)
    live(edgefuse.fit(config), log, problem(5)[1], everyone)
    assert refit_gain(log).verdict == "Answer 15 more to find out."
    live(edgefuse.fit(config), log, data, everyone)
    right, acts, _ = refit_gain(log).rows
    test, refitted = problem(3000, seed=1)[1], edgefuse.fit(config, log)
    batch = edgefuse.load(refitted).decide_batch(test)
    assert right[2] == pytest.approx((batch.label_indexes == test["label"]).mean(), abs=0.04)
    assert acts[1:] == (0, pytest.approx((batch.actions == "act").mean(), abs=0.06))
    page.goto(served(log))
    expect(page.locator("#gain-verdict")).to_have_text("Worth a refit.")
    live(refitted, log, problem(600, seed=2)[1], everyone)
    assert refit_gain(log).verdict == "Little to gain yet."


def test_answers_to_questions_from_before_a_refit_count(log):
    config, data = problem(400)
    live(edgefuse.fit(config), log, data, everyone)
    late = problem(400, seed=1)[1]
    batch = live(edgefuse.fit(config), log, late, nobody)
    refitted = edgefuse.fit(config, log)
    live(refitted, log, problem(2, seed=2)[1], everyone)
    assert refit_gain(log).verdict == "Answer 18 more to find out."
    truth = np.array(batch.classes)[late["label"]]
    answers = [Outcome(id, ANSWERED, label) for id, label in zip(batch.ids, truth, strict=True)]
    record_outcomes(log, answers[:3])
    assert refit_gain(log).verdict == "Answer 15 more to find out."
    record_outcomes(log, answers)
    # "Now" is what the refitted artifact makes of them, not the unfitted one that asked.
    gain, now = refit_gain(log), edgefuse.load(refitted).decide_batch(late)
    assert gain.verdict == "Little to gain yet." and "402 answers" in gain.note
    assert gain.rows[0][1] == pytest.approx((now.labels == truth).mean(), abs=0.01)
    assert gain.rows[1][1] == pytest.approx((now.actions == "act").mean(), abs=0.02)


def test_media_is_private_and_bounded_and_other_files_are_left_alone(log, tmp_path):
    store, folder = MediaStore(tmp_path / "asked", log, max_mb=0.1, max_days=2), tmp_path / "asked"
    assert folder.stat().st_mode & 0o777 == 0o700
    for id in range(1, 41):
        store.keep(id, "../a b", bytes(10_000), ".wav")
        os.utime(path := media_of(log, id, 0)["../a b"], (0, path.stat().st_mtime - 100 + id))
        assert sum(file.stat().st_size for file in folder.iterdir()) <= 0.1 * 2**20
    assert {file.stat().st_mode & 0o777 for file in folder.iterdir()} == {0o600}
    assert not media_of(log, 1, 0) and media_of(log, 35, 0) and path.parent == folder
    (folder / "1-holiday.jpg").touch()
    for old in (path, folder / "1-holiday.jpg"):
        os.utime(old, (0, path.stat().st_mtime - 3 * 86400))
    store.prune()
    assert not path.exists() and (folder / "1-holiday.jpg").exists() and media_of(log, 39, 0)


def test_a_question_is_never_shown_with_another_log_s_picture(asked, fitted, tmp_path):
    MediaStore(tmp_path / "asked", other := tmp_path / "other.db")
    live(fitted, other, problem(3)[1], nobody)
    assert make_app(other).test_client().get("/api/media/1?reading=frame").status_code == 404
    os.utime(media_of(asked, 1, 0)["frame"], (0, rows_of(asked)[0]["time"] - 60))
    assert make_app(asked).test_client().get("/api/media/1?reading=frame").status_code == 404


def test_an_answer_nested_without_end_is_refused(asked):
    client = make_app(asked).test_client()
    response = client.put("/api/answers/1", data="[" * 500_000, content_type="application/json")
    assert response.status_code == 400
