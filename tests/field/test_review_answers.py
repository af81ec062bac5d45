"""No answer is lost, overwritten or given unseen: by mouse, keys and touch, on a bad network."""

import io
import re
import time

import numpy as np
import pytest
import soundfile
from playwright.sync_api import expect

from edgefuse.field.log.feedback import Outcome, record_outcomes
from edgefuse.field.review.app import make_app
from edgefuse.field.review.store import MediaStore
from tests.field.helpers import live, nobody, rows_of
from tests.field.review_page import change, choice, outcomes, png, press, says, shows
from tests.helpers import one_signal, problem, runtime_of

OPEN = None, None


def ask(log, n_rows=3, classes=("cat", "dog"), **config):
    with runtime_of(one_signal("logits", list(classes)) | config, log=log) as runtime:
        for _ in range(n_rows):
            runtime.decide({"x": 0.5 - np.arange(len(classes))})


def lose_reply(route):
    route.fetch()
    route.abort()


@pytest.fixture
def recording(tmp_path):
    """A minute of sound, whose level is a hundredth of its second."""
    path = tmp_path / "<b>dawn.wav"
    soundfile.write(path, np.arange(60).repeat(8000) / 100, 8000)
    return path


def test_an_old_answer_and_an_action_are_found_and_changed(log, fitted, served, page):
    batch = live(fitted, log, problem(60)[1], nobody)
    acted = batch.ids[batch.actions == "act"].tolist()
    asked, classes = int(batch.ids[batch.actions == "ask"][0]), batch.classes
    record_outcomes(log, [Outcome(asked, "corrected", classes[0], time_s=time.time() - 86400)])
    before = rows_of(log)
    page.goto(served(log))
    page.locator("#recent").get_by_label(f"Go to {asked}").click()
    shows(page, asked)
    expect(page.locator("#answered")).to_have_text(f"Answered: {classes[0]}")
    page.keyboard.press("2")
    says(page, f"{asked}: {classes[1]}")
    assert outcomes(log)[asked - 1][1] == classes[1]
    page.locator("#undo").click()
    shows(page, asked)
    assert rows_of(log) == before
    page.get_by_label("Actions").check()
    page.get_by_role("button", name="Older").click()
    page.locator("#recent").get_by_label(f"Go to {acted[-9]}", exact=True).click()
    shows(page, acted[-9])
    said = batch.labels[acted[-9] - 1]
    expect(page.locator("#why")).to_have_text(f"It acted on {said}.")
    choice(page, other := next(name for name in classes if name != said)).click()
    says(page, f"{acted[-9]}: {other}")
    assert outcomes(log)[acted[-9] - 1] == ("corrected", other)


def test_enter_saves_whatever_was_clicked_before(log, recording, served, page):
    ask(log, 4, multi_label=True)
    change(log, 1, extras={"file": str(recording), "start_s": 0, "end_s": 30})
    page.goto(served(log))
    shows(page, 4)
    press(page, "Enter", 3)
    press(page, "Enter", 2)
    page.locator("#undo").click()
    shows(page, 3)
    page.keyboard.press("2")
    press(page, "Enter", 2)
    page.locator("#skip").click()
    shows(page, 1)
    page.locator("audio").click(position={"x": 20, "y": 20})
    expect(page.locator("audio")).to_have_js_property("paused", False)
    page.keyboard.press("Enter")
    expect(page.locator("#done")).to_be_visible()
    cat = "confirmed", '["cat"]'
    assert outcomes(log) == [cat, OPEN, ("corrected", '["cat", "dog"]'), cat]
    # By the keys alone, Enter still presses the button that has the focus.
    expect(page.locator("#undo")).to_be_enabled()
    page.locator("#undo").focus()
    press(page, "Enter", 1)
    assert outcomes(log)[0] == OPEN


def test_a_second_press_does_not_answer_the_next_question(log, served, page):
    ask(log, multi_label=True)
    page.goto(served(log))
    shows(page, 3)
    # The press comes 150 ms after the next question appears, however long that took.
    page.evaluate("""() => new MutationObserver((_, observer) => {
        observer.disconnect();
        const enter = new KeyboardEvent("keydown", {key: "Enter", bubbles: true});
        setTimeout(() => document.body.dispatchEvent(enter), 150);
    }).observe(document.getElementById("kind"), {childList: true})""")
    press(page, "Enter", 2)
    assert outcomes(log) == [OPEN, OPEN, ("confirmed", '["cat"]')]


def test_a_typed_class_is_saved_and_a_change_keeps_the_rest(log, served, phone):
    ask(log, 1, [f"bird {k}" for k in range(12)], multi_label=True)
    record_outcomes(log, [Outcome(1, "corrected", {"bird 9": 0, "bird 10": 1})])
    phone.goto(served(log))
    phone.get_by_label("Go to 1").tap()
    expect(choice(phone, "bird 10")).to_have_attribute("aria-pressed", "true")
    phone.get_by_label("Another class").fill("brid")
    phone.locator("#save").tap()
    says(phone, "“brid” is not a class")
    phone.get_by_label("Another class").fill("bird 11")
    phone.locator("#save").tap()
    says(phone, "1: bird 0, bird 10, bird 11")
    assert outcomes(log)[0][1] == '["bird 0", "bird 10", "bird 11"]'


def test_two_devices_never_overwrite_each_other_in_silence(asked, served, page, phone):
    url = served(asked)
    for one in (page, phone):
        one.goto(url)
        shows(one, 3)
    place = choice(phone, "dog").bounding_box()
    press(page, "1", 2)
    expect(phone.locator("#answered")).to_have_text("Answered: cat")
    assert choice(phone, "dog").bounding_box() == place
    choice(phone, "dog").tap()
    says(phone, "3 is already answered: cat")
    assert outcomes(asked)[2] == ("corrected", "cat")
    choice(phone, "dog").tap()
    shows(phone, 2)
    page.keyboard.press("u")
    says(page, "Not undone: it was answered meanwhile")
    assert outcomes(asked)[2] == ("confirmed", "dog")
    phone.locator("#undo").tap()
    shows(phone, 3)
    assert outcomes(asked) == [OPEN, OPEN, ("corrected", "cat")]


@pytest.mark.parametrize("fail", [lambda route: route.abort(), lose_reply], ids=["asking", "reply"])
def test_what_fails_on_the_network_is_tried_again(asked, served, page, fail):
    faults = []
    page.route("**/api/answers/*", lambda one: faults.pop()(one) if faults else one.fallback())
    page.goto(served(asked))
    shows(page, 3)
    press(page, "2", 2)
    faults.append(fail)
    page.keyboard.press("1")
    says(page, "already answered: cat" if fail is lose_reply else "Not saved: cannot reach")
    choice(page, "cat").click()
    shows(page, 1)
    before = outcomes(asked)
    assert before == [OPEN, ("confirmed", "cat"), ("confirmed", "dog")]
    page.keyboard.press("2")
    expect(page.locator("#done")).to_be_visible()
    faults.append(fail)
    page.locator("#undo").click()
    says(page, "Not undone: cannot reach")
    page.locator("#undo").click()
    says(page, "1: undone")
    assert outcomes(asked) == before


def test_a_lost_connection_is_said_and_mends(asked, served, phone):
    is_down = False
    phone.route("**/api/questions**", lambda route: route.abort() if is_down else route.fallback())
    phone.goto(served(asked))
    shows(phone, 3)
    is_down = True
    choice(phone, "dog").tap()
    expect(phone.locator("#problem")).to_contain_text("Cannot reach edgefuse review.")
    expect(phone.locator("#question")).to_be_hidden()
    expect(phone.locator("#done")).to_be_hidden()
    is_down = False
    shows(phone, 2)
    expect(phone.locator("#problem")).to_be_hidden()


def test_a_picture_is_waited_for_and_tried_again(asked, served, page):
    held, caption = [], page.locator("#media figcaption")
    page.route("**/api/media/3*", lambda route: held.append(route))
    page.goto(served(asked))
    expect(caption).to_have_text("Loading…")
    expect(page.locator("#skip")).to_be_enabled()
    page.keyboard.press("1")
    held[0].abort()
    expect(caption).to_contain_text("The picture did not arrive")
    page.unroute_all()
    for route in held[1:]:
        route.abort()
    expect(page.locator("#media img")).to_have_js_property("naturalWidth", 8)
    expect(caption).to_be_hidden()
    assert outcomes(asked) == [OPEN] * 3


def test_a_picture_that_is_missing_late_or_damaged_is_explained(log, served, page, tmp_path):
    ask(log, 2)
    store = MediaStore(tmp_path / "asked", log)
    store.keep(1, "frame", b"no picture", ".png")
    page.goto(served(log))
    expect(page.locator("#media")).to_contain_text("No picture or sound was kept")
    store.keep(2, "frame", png("red"), ".png")
    expect(page.locator("#media img")).to_have_js_property("naturalWidth", 8)
    shows(page, 2)
    press(page, "1", 1)
    expect(page.locator("#media")).to_have_text("The picture is damaged.")


def test_on_a_phone_names_are_whole_and_the_picture_is_in_view(log, served, phone, tmp_path):
    names = ["Bartholomew", "Konstantinopoulos", "Schwarzenberger-Wolfeschlegel", "Al"]
    ask(log, 6, names)
    store = MediaStore(tmp_path / "asked", log)
    for id in range(1, 7):
        store.keep(id, "frame", png("red"), ".png")
    phone.goto(served(log))
    shows(phone, 6)
    heights = {one.bounding_box()["height"] for one in phone.locator("#choices span").all()}
    assert len(heights) == 1 and phone.evaluate("document.documentElement.scrollWidth") <= 390
    phone.get_by_label("Go to 1").tap()
    shows(phone, 1)
    expect(phone.locator("#media img")).to_be_in_viewport(ratio=1)
    # A key does not answer what is out of sight.
    phone.evaluate("scrollTo(0, 1000)")
    phone.keyboard.press("1")
    expect(phone.locator("#media img")).to_be_in_viewport(ratio=1)
    press(phone, "4", 6)
    assert outcomes(log) == [("corrected", "Al")] + [OPEN] * 5


def test_a_search_finds_one_of_several_labels(log):
    config = one_signal("logits", ["cat", "Éléphant"]) | {"multi_label": True}
    with runtime_of(config, log=log) as runtime:
        for logits in ([5, -5], [5, 5], [-5, -5], [-5, -5]):
            runtime.decide({"x": logits})
    record_outcomes(log, [Outcome(id, "corrected", {"cat": id - 3}) for id in (3, 4)])
    client = make_app(log).test_client()
    for text, ids in {"Cat": [4, 2, 1], "Éléphant": [2], "ca": []}.items():
        found = client.get("/api/questions", query_string={"search": text}).json["recent"]
        assert [one["id"] for one in found] == ids
    assert "at most 256" in client.get(f"/api/questions?search={'x' * 257}").json["error"]


def test_a_ref_is_shown_and_searched_as_text(asked, served, page):
    refs = ["7", "SN-0072", "<img src=x onerror=alert(1)> 50%' OR '1"]
    for id, ref in enumerate(refs, 1):
        change(asked, id, extras={"ref": ref})
    client = make_app(asked).test_client()
    wanted = {"7": [1, 2], "sn-00": [2], "%": [3], "_": [], "3": [3], "CAT": [2, 1]}
    for text, ids in wanted.items():
        found = client.get("/api/questions", query_string={"search": text}).json["recent"]
        assert [one["id"] for one in found] == ids
    page.goto(served(asked))
    shows(page, 3)
    expect(page.locator("#ref")).to_have_text(refs[2])
    page.get_by_label("Search").press_sequentially("sn-0072")
    expect(page.locator("#recent li")).to_have_text([re.compile("SN-0072")])
    page.locator("#recent button").click()
    shows(page, 2)
    assert outcomes(asked) == [OPEN] * 3


def test_a_part_of_a_recording_is_played_while_its_file_is_there(log, recording, served, page):
    ask(log, 2)
    change(log, 2, extras={"file": str(recording), "start_s": 42, "end_s": 45.0})
    change(log, 1, extras={"file": str(recording.with_name("gone.wav")), "start_s": 3, "end_s": 66})
    page.goto(served(log))
    shows(page, 2)
    expect(page.locator("#media")).to_have_text("<b>dawn.wav, 0:42 to 0:45.")
    expect(page.locator("audio")).to_have_js_property("duration", 3)
    page.keyboard.press("p")
    page.wait_for_function("() => document.querySelector('audio').currentTime > 0")
    press(page, "1", 1)
    expect(page.locator("#media")).to_have_text(
        "gone.wav, 0:03 to 1:06. The recording is no longer there."
    )


def test_only_the_part_that_the_log_names_is_served(log, recording, tmp_path):
    ask(log, 4)
    (tmp_path / "notes.txt").write_text("private")
    change(log, 1, extras={"file": recording.name, "start_s": 58, "end_s": 61})
    change(log, 2, extras={"file": str(tmp_path / "notes.txt"), "start_s": 0, "end_s": 3})
    change(log, 3, extras={"file": str(recording), "start_s": 90, "end_s": 93})
    client = make_app(log).test_client()
    samples, rate_hz = soundfile.read(io.BytesIO(client.get("/api/media/1?start_s=0").data))
    assert rate_hz == 8000 and samples == pytest.approx(np.repeat([0.58, 0.59], 8000), abs=1e-3)
    for path in ("2", "3", "4", f"4?file={recording}", f"4?reading={recording}"):
        response = client.get(f"/api/media/{path}")
        assert response.status_code in (400, 404) and b"private" not in response.data
