"""The real clients from npm, which `make test-slow` installs from tests/clients/package.json."""

import os
from dataclasses import dataclass
from pathlib import Path

import pytest

MODULES = Path(__file__).parents[1] / "clients" / "node_modules"


@dataclass(frozen=True)
class NpmClients:
    modules: Path = MODULES
    claude: Path = MODULES / ".bin" / "claude"
    codex: Path = MODULES / ".bin" / "codex"
    tsc: Path = MODULES / ".bin" / "tsc"
    vitest: Path = MODULES / ".bin" / "vitest"


def find_npm_clients():
    """Skips the test if the clients are not installed, unless PLAYHEAD_TEST_NPM demands them."""
    if (MODULES / ".installed").exists():
        return NpmClients()
    problem = "the npm clients are not installed: run `make npm-clients`"
    if os.environ.get("PLAYHEAD_TEST_NPM"):
        pytest.fail(problem)
    pytest.skip(problem)
