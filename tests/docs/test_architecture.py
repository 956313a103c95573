"""The names and folders that docs/architecture.md cites exist. test_pages.py checks its links to files."""

import re
import tomllib

import griffe

from support.manual import ROOT

PAGE = (ROOT / "docs" / "architecture.md").read_text("utf-8")
CITATION = re.compile(r"\[`([\w.]+)`\]\(\.\./([\w/]+\.py)\)")


def defines(file, dotted_name):
    """Whether a file has the definition of a name, and not just an import of it."""
    path = ROOT / file
    definition = griffe.visit(path.stem, path, path.read_text("utf-8"))
    for name in dotted_name.split("."):
        definition = definition.members.get(name)
        if definition is None or definition.is_alias:
            return False
    return True


def test_every_cited_name_is_defined_in_the_file_that_it_links_to():
    citations = CITATION.findall(PAGE)
    assert citations
    assert [(name, file) for name, file in citations if not defines(file, name)] == []


def test_no_class_is_cited_without_a_link():
    assert re.findall(r"`[A-Z][\w.]+`", CITATION.sub("", PAGE)) == []


def test_the_table_of_folders_is_the_order_that_the_linter_enforces():
    contracts = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["tool"]["importlinter"]["contracts"]
    [layers] = [contract["layers"] for contract in contracts if contract["type"] == "layers"]
    assert re.findall(r"^\| `(\w+)` \|", PAGE, re.MULTILINE) == layers[::-1]
