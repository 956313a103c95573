import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.http import PATIENCE
from support.manual import ROOT
from support.npm_clients import NPM_OFFLINE
from support.processes import KEY, Workspace

PACKAGE = ROOT / "typescript"


class NodeProject(Workspace):
    """A user's project, with the files of project/, the real clients, and Playhead's package as npm installs it."""

    def __init__(self, folder, clients, installed):
        super().__init__(folder)
        self.clients = clients
        self.env |= {"PATH": f"{Path(sys.executable).parent}:{self.env['PATH']}", "NO_COLOR": "1"}
        shutil.copytree(Path(__file__).with_name("project"), folder, dirs_exist_ok=True)
        (folder / "package.json").write_text('{"type": "module"}')
        modules = clients.link_into(folder)
        if installed.is_symlink():
            (modules / "playhead").symlink_to(installed.resolve())
        else:
            shutil.copytree(installed, modules / "playhead")

    def write(self, name, text):
        (self.folder / name).write_text(text, "utf-8")

    def execute(self, *command, exits=0, **env):
        """Returns what the command printed."""
        process = self.spawn(command, env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, encoding="utf-8")
        output = process.communicate(timeout=PATIENCE * 3)[0]
        assert process.returncode == exits, output
        return output

    def vitest(self, *arguments, provider=None, exits=0, **env):
        """Returns the output, and each test's failure messages by its name."""
        if provider:
            env = {"OPENAI_BASE_URL": f"{provider.url}/v1", "OPENAI_API_KEY": KEY} | env
        reporters = ["--reporter=default", "--reporter=json", "--outputFile=results.json", "--testTimeout=60000"]
        output = self.execute(self.clients.vitest, "run", *reporters, *arguments, exits=exits, **env)
        files = json.loads((self.folder / "results.json").read_text())["testResults"]
        return output, {test["title"]: test["failureMessages"] for file in files for test in file["assertionResults"]}

    def tool_runs(self):
        """The tools that have really run since the last call."""
        log = self.folder / "ran.log"
        names = log.read_text().split() if log.exists() else []
        log.unlink(missing_ok=True)
        return names


@pytest.fixture(scope="session")
def installed(tmp_path_factory, npm_clients):
    """Where npm has installed the package, from its folder and from a packed tarball. It needs no registry."""
    with Workspace(tmp_path_factory.mktemp("npm")) as workspace:

        def npm(*arguments):
            assert workspace.spawn(["npm", "--silent", *arguments], NPM_OFFLINE).wait(PATIENCE) == 0

        npm("pack", PACKAGE)
        [tarball] = workspace.folder.glob("*.tgz")
        sources = {"folder": PACKAGE, "tarball": tarball}
        for name, source in sources.items():
            npm("install", "--prefix", name, source)
        return {name: workspace.folder / name / "node_modules" / "playhead" for name in sources}


@pytest.fixture
def project(request, tmp_path, npm_clients, installed):
    """It has the package from the tarball, unless the test's parameter says `folder`."""
    with NodeProject(tmp_path, npm_clients, installed[getattr(request, "param", "tarball")]) as project:
        yield project
