"""The real clients from npm, which `make test-slow` installs from tests/clients/package.json."""

import os
from dataclasses import dataclass
from pathlib import Path

import pytest

MODULES = Path(__file__).parents[1] / "clients" / "node_modules"
NPM_OFFLINE = {"npm_config_offline": "true", "npm_config_audit": "false", "npm_config_update_notifier": "false"}


@dataclass(frozen=True)
class NpmClients:
    modules: Path = MODULES
    claude: Path = MODULES / ".bin" / "claude"
    codex: Path = MODULES / ".bin" / "codex"
    tsc: Path = MODULES / ".bin" / "tsc"
    vitest: Path = MODULES / ".bin" / "vitest"

    def link_into(self, folder):
        """Gives a project the Vercel AI SDK and Vitest, and returns its node_modules."""
        modules = folder / "node_modules"
        modules.mkdir()
        for name in (".bin", "ai", "@ai-sdk", "@types", "vitest", "zod"):
            (modules / name).symlink_to(self.modules / name)
        return modules


def find_npm_clients():
    """Skips the test if the clients are not installed, unless PLAYHEAD_TEST_NPM demands them."""
    if (MODULES / ".installed").exists():
        return NpmClients()
    problem = "the npm clients are not installed: run `make npm-clients`"
    if os.environ.get("PLAYHEAD_TEST_NPM"):
        pytest.fail(problem)
    pytest.skip(problem)
