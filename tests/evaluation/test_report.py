"""The HTML reports, in a real browser."""

import pickle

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
    for words in ("Sensitivity", "AUROC", "Escapes per 1,000", "second line", "camera is frozen"):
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
