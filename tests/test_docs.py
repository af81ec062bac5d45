"""The manual's examples run, its links hold, and its references are complete."""

import dataclasses
import os
import re
import subprocess
import sys
from pathlib import Path

import click
import pytest

from edgefuse.cli import cli
from edgefuse.config import spec

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("deploy/*.md")])

WALKTHROUGHS = ("porch", "doorbell", "recorder", "inspection", "room")  # they have their own tests
ENVIRONMENT = os.environ | {
    "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
}


def blocks_of(page):
    return re.findall(r"^```(sh|python|yaml)\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


EXAMPLES = [page for page in PAGES if blocks_of(page) and page.stem not in WALKTHROUGHS]


@pytest.mark.parametrize("page", EXAMPLES, ids=lambda page: page.stem)
def test_the_examples_run_in_order(page, tmp_path):
    blocks = blocks_of(page)
    program = "\n".join(text for language, text in blocks if language == "python")
    for language, text in blocks:
        if language == "yaml":
            (tmp_path / text.split()[1]).write_text(text)
        elif language == "sh" or program:
            command = ["bash", "-eo", "pipefail"] if language == "sh" else [sys.executable]
            script, program = (text, program) if language == "sh" else (program, "")
            done = subprocess.run(
                [*command, "-c", script], cwd=tmp_path, env=ENVIRONMENT, capture_output=True
            )
            assert done.returncode == 0, (script, done.stderr.decode())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_links_hold(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def test_every_key_and_option_is_in_the_reference():
    kinds = filter(dataclasses.is_dataclass, vars(spec).values())
    keys = {field.name for kind in kinds for field in dataclasses.fields(kind)} - {"removed"}
    assert keys <= set(re.findall(r"\w+", (ROOT / "docs/config.md").read_text("utf-8")))
    context, words = click.Context(cli), set()
    for name in cli.list_commands(context):
        options = [p for p in cli.get_command(context, name).params if isinstance(p, click.Option)]
        words |= {name, *((option.secondary_opts or option.opts)[-1] for option in options)}
    assert words <= set(re.findall(r"[\w-]+", (ROOT / "docs/cli.md").read_text("utf-8")))
