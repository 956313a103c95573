"""The generated pages in docs/reference are current and complete."""

import subprocess
import sys

import pytest

from support.manual import GENERATED_PAGES, ROOT


def test_the_pages_are_what_the_code_gives_now(tmp_path):
    subprocess.run([sys.executable, ROOT / "scripts" / "generate_reference.py", tmp_path], check=True)
    fresh = {page.name: page.read_text("utf-8") for page in tmp_path.iterdir()}
    committed = {page.name: page.read_text("utf-8") for page in GENERATED_PAGES}
    assert committed == fresh, "run `make docs`"


@pytest.mark.parametrize("page", GENERATED_PAGES, ids=lambda page: page.stem)
def test_everything_has_a_description(page):
    lines = page.read_text("utf-8").splitlines()
    assert [line for line in lines if "(no description)" in line] == [], "add a docstring or a help text"
