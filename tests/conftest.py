import os
from pathlib import Path

import pytest

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # the tests themselves run side by side
os.environ["ORT_DISABLE_TELEMETRY"] = "1"


@pytest.fixture(scope="session")
def shared_data():
    """The folder of public data and models, which is kept outside the project."""
    folder = os.environ.get("EDGEFUSE_TEST_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("EDGEFUSE_TEST_DATA does not name the folder of public data")
    return Path(folder).resolve()


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    from tests.helpers import program

    with sync_playwright() as playwright:
        flags = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
        yield playwright.chromium.launch(executable_path=program("chromium"), args=flags)
