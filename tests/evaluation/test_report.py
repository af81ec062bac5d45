"""The HTML reports, in a real browser."""

import pickle

import numpy as np
import pytest
from PIL import Image

import edgefuse
from tests.evaluation.helpers import LINE, line_rows
from tests.field.helpers import live
from tests.helpers import problem

NAMES = [
    "<script>alert(1)</script>",
    "<img src=x onerror=alert(2)>",
    "$\\oops$ {{ 7*7 }}",
    "猫 &amp;",
]


@pytest.fixture(scope="module")
def hostile():
    """An artifact whose classes and signals have names that a page must not act on."""

    def rows(seed):
        return dict(zip([*NAMES[:3], "label"], problem(600, seed=seed)[1].values(), strict=True))

    config = {"classes": NAMES, "signals": dict.fromkeys(NAMES[:3], "logits")}
    return edgefuse.fit(config, rows(0)), rows(1) | {"site": [NAMES[0], NAMES[2]] * 300}


def opened(browser, path):
    page, events = browser.new_page(), []
    page.on("dialog", lambda dialog: (events.append(dialog.message), dialog.dismiss()))
    page.on("request", lambda request: events.append(request.url))
    page.goto(path.as_uri())
    assert [event for event in events if not event.startswith("data:")] == [path.as_uri()]
    assert set(page.evaluate("[...document.images].map(image => image.naturalWidth > 0)")) == {True}
    assert page.locator("script").count() == 0
    return page


def test_the_evaluation(browser, hostile, tmp_path):
    result = edgefuse.evaluate(*hostile)
    page = opened(browser, result.report(tmp_path / "report.html"))
    assert page.locator("h1 + #verdict p").all_inner_texts() == result.verdict
    wanted = ["Does 90% mean 90%?", "Confusion matrix", "The worst mistakes", "Head to head"]
    assert [title for title in page.locator("h2").all_inner_texts() if title in wanted] == wanted
    assert {*NAMES} <= {*page.locator("td").all_inner_texts()}
    assert result.artifact_id in page.inner_text("body")


def test_a_line_fits_a_phone(browser, tmp_path):
    rows = line_rows(600, 0.3, 1) | {"site": ["first line", "second line"] * 300}
    result = edgefuse.evaluate(edgefuse.fit(LINE, line_rows(600, 0.3, 0)), rows)
    page = opened(browser, result.report(tmp_path / "report.html"))
    page.set_viewport_size({"width": 375, "height": 700})
    too_wide = "boxes => boxes.filter(box => box.scrollWidth > box.clientWidth).length"
    assert page.locator("html, .scroll").evaluate_all(too_wide) == 0
    for words in ("Sensitivity", "AUROC", "Misses per 1,000", "second line", "camera is frozen"):
        assert words in page.inner_text("body")


def test_the_monitor(browser, hostile, tmp_path):
    live(hostile[0], tmp_path / "audit.db", hostile[1])
    page = opened(browser, edgefuse.monitor(tmp_path / "audit.db").report(tmp_path / "m.html"))
    assert "No drift" in page.inner_text("#verdict")
    assert NAMES[0] in page.locator("td").all_inner_texts()


def test_the_diagrams_as_files(hostile, tmp_path):
    result = edgefuse.evaluate(*hostile)
    with Image.open(result.plot(tmp_path / "a.png")) as image:
        assert image.width > 1000
    svg = result.plot(tmp_path / "a.svg").read_text("utf-8")
    assert "&lt;script&gt;" in svg and "<script" not in svg
    with pytest.raises(edgefuse.ConfigError, match="must end in"):
        result.plot(tmp_path / "a.bmp")


def test_results_pickle_and_show_themselves(hostile, tmp_path):
    live(hostile[0], tmp_path / "audit.db", hostile[1])
    for result in (
        edgefuse.evaluate(*hostile),
        edgefuse.compare(hostile[0], *hostile),
        edgefuse.monitor(tmp_path / "audit.db"),
        edgefuse.profile(hostile[0], seconds=0.05),
    ):
        assert pickle.loads(pickle.dumps(result)).to_dict() == result.to_dict()
        assert 20 < len(repr(result)) < 400
        assert result._repr_html_().count("<") == 2  # one frame, with the page inside it as text
        assert result.plot()._repr_png_().startswith(b"\x89PNG")


def test_load_takes_what_recalibrate_returns(hostile):
    result = pickle.loads(pickle.dumps(edgefuse.recalibrate(*hostile)))
    assert edgefuse.load(result).artifact is result.artifact and len(repr(result.artifact)) < 80


def many_labels(n_rows, seed):
    rng = np.random.default_rng(seed)
    labels = rng.random((n_rows, 80)) < 0.1
    return {"front": 4 * labels - 2 + rng.normal(size=labels.shape), "label": labels}


@pytest.mark.parametrize("multi_label", [False, True])
def test_tables_are_whole_at_every_width_and_on_paper(browser, tmp_path, multi_label):
    if multi_label:
        classes = [f"Pneumomediastinum {k}" for k in range(80)]
        config = {"classes": classes, "multi_label": True, "signals": {"front": "logits"}}
        config["decision"] = {"max_miss": {classes[0]: 0.2}}
        fit_rows, rows = many_labels(300, 0), many_labels(150, 1)
    else:
        config, fit_rows = problem(1500, n_classes=20)
        classes, rows = config["classes"], problem(1500, n_classes=20, seed=1)[1]
        rows["site"] = ["the_north_building_second_floor_line_three", "b"] * 750
    result = edgefuse.evaluate(edgefuse.fit(config, fit_rows), rows, watch=False)
    page = opened(browser, result.report(tmp_path / "report.html"))
    assert {*classes} <= {*page.locator("section td").all_inner_texts()}
    assert page.locator("nav a").all_inner_texts() == page.locator("h2").all_inner_texts()[1:]
    assert not page.locator("details:has-text('Head to head') table").is_visible()

    page.set_viewport_size({"width": 360, "height": 640})
    box = page.locator("#cards").bounding_box()
    assert box["y"] + box["height"] < 640 and page.locator("time").inner_text()
    page.evaluate("document.querySelectorAll('details').forEach(one => one.open = true)")
    too_wide = "boxes => boxes.filter(box => box.scrollWidth > box.clientWidth + 1).length"
    for media, width in (("screen", 360), ("screen", 641), ("screen", 768), ("print", 680)):
        page.emulate_media(media=media)
        page.set_viewport_size({"width": width, "height": 700})
        assert page.locator("html, .scroll, td").evaluate_all(too_wide) == 0, width
