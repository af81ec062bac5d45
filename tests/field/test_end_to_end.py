"""Two YAML files and no code: it asks, a person answers on the page, and after a refit it acts."""

import io
import re
import signal
import subprocess
import time

import numpy as np
import yaml
from PIL import Image
from playwright.sync_api import expect

from tests.field.helpers import rows_of
from tests.field.mosquitto import Peer, serving
from tests.field.sensors import GREEN, RED, colour_signal, picture, write_video
from tests.helpers import EDGEFUSE, cli

N_VISITS = 24
SOURCES = """
sources:
  frame: {video: porch.mkv}
  bell: {mqtt: zigbee2mqtt/bell, field: action}
event: {opens: bell, quiet_s: 0.12}
"""


def answer_by_looking(browser, log):
    """Answer every question on the page, from the picture that it shows."""
    command = [*EDGEFUSE, "review", log, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as review:
        try:
            page = browser.new_page()
            page.goto(review.stdout.readline().split()[-1])
            for n_answered in range(1, N_VISITS + 1):
                shown = page.locator("#question")
                # Until it can be answered, the picture on show may be the last question's.
                expect(shown).to_have_attribute("data-id", re.compile(r"\d"), timeout=30_000)
                image = page.locator("#media img")
                expect(image).to_have_js_property("naturalWidth", 16, timeout=30_000)
                id, seen = (
                    shown.get_attribute("data-id"),
                    Image.open(io.BytesIO(image.screenshot())),
                )
                red, green, *_ = np.asarray(seen).mean((0, 1))
                page.get_by_role("button", name="red" if red > green else "green").click()
                expect(page.locator("#n-labels")).to_have_text(str(n_answered), timeout=30_000)
                if n_answered < N_VISITS:
                    expect(shown).not_to_have_attribute("data-id", id, timeout=30_000)
        finally:
            review.terminate()


def test_from_no_labels_to_acting(broker, browser, tmp_path, log):
    config, artifact = tmp_path / "porch.yaml", tmp_path / "porch.efz"
    signals = {"seen": colour_signal(tmp_path)}
    config.write_text(yaml.safe_dump({"classes": ["red", "green"], "signals": signals}))
    (tmp_path / "sources.yaml").write_text(SOURCES)
    rng = np.random.default_rng(0)
    colours = np.array([RED, GREEN])[rng.integers(2, size=3600)] + rng.integers(30, size=(3600, 3))
    write_video(tmp_path / "porch.mkv", (picture(colour, (16, 16)) for colour in colours), fps=20)
    cli("fit", config, "-o", artifact)
    options = (
        "--sources",
        tmp_path / "sources.yaml",
        "--log",
        log,
        "--keep-asked",
        tmp_path / "kept",
    )

    with serving(broker, artifact, *options) as service:
        peer = Peer(broker)

        def visit():
            while peer.heard["decisions"].empty():  # a ring within a visit only prolongs it
                peer.send("zigbee2mqtt/bell", {"action": "single"}, prefix="")
                time.sleep(0.16)
            record = peer.next("decisions")
            return visit() if record["action"] == "abstain" else record

        assert {visit()["action"] for _ in range(N_VISITS)} == {"ask"}
        answer_by_looking(browser, log)
        answered = [row for row in rows_of(log) if row["outcome"]]
        assert [row["true_label"] for row in answered] == [row["label"] for row in answered]
        cli("fit", config, log, "-o", artifact)
        service.send_signal(signal.SIGHUP)
        deadline = time.monotonic() + 60
        while visit()["action"] != "act":
            assert time.monotonic() < deadline
