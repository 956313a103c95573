"""Real `playhead` processes, each with a clean environment and no way to a real provider."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from playhead.schemas.settings import BUILT_IN_UPSTREAMS
from support.http import JSON, PATIENCE, begin, dead_port, fetch, wait_for

KEY = "sk-dummy-7c1f0b9e4d2a6835"
PLAYHEAD = [sys.executable, "-m", "playhead"]


def support_program(name):
    """-P keeps support/http.py from standing in for the standard library's."""
    return [sys.executable, "-P", str(Path(__file__).with_name(f"{name}.py"))]


SDK_AGENT, SMALL_AGENT = support_program("sdk_agent"), support_program("small_agent")
EXAMPLE_AGENT = [sys.executable, str(Path(__file__).parents[2] / "examples" / "tool_loop.py")]


@dataclass
class Serve:
    process: subprocess.Popen
    log: Path
    port: int
    dashboard_port: int

    def post(self, path, body, headers=None):
        return fetch(self.port, "POST", path, body, JSON | (headers or {}))

    def begin(self, path, body):
        return contextlib.closing(begin(self.port, "POST", path, body, JSON))

    def get(self, path, headers=None):
        return fetch(self.dashboard_port, "GET", path, headers=headers)

    def settle(self):
        wait_for(lambda: self.get("/healthz").json["pending"] == 0)

    def api(self, path):
        self.settle()
        reply = self.get(f"/api/{path}")
        assert reply.status == 200, reply.text
        return reply.json

    def metrics(self):
        """Each sample's value, by its name and its labels as they are written."""
        lines = (line.rpartition(" ") for line in self.get("/metrics").text.splitlines() if not line.startswith("#"))
        return {name: float(value) for name, _, value in lines}

    def recorder(self):
        """The id of the child process."""
        [child] = wait_for(lambda: set(living(self.process.pid)) - {self.process.pid})
        return child

    def stop(self, how=signal.SIGINT):
        """Signals the whole group, as a terminal does."""
        os.killpg(self.process.pid, how)
        return self.process.wait(PATIENCE)


def living(group):
    """The ids of a process group's members."""
    table = subprocess.run(["ps", "-A", "-o", "pid=,pgid=,stat="], capture_output=True, text=True, check=True).stdout
    return [
        int(pid) for pid, pgid, state in map(str.split, table.splitlines()) if int(pgid) == group and state[0] != "Z"
    ]


class Workspace(contextlib.ExitStack):
    def __init__(self, folder):
        super().__init__()
        folder.mkdir(exist_ok=True)
        self.folder = folder
        self.home = folder / "home"
        self.home.mkdir()
        self.nowhere = f"http://127.0.0.1:{self.enter_context(dead_port())}"
        overrides = "".join(f'{name} = {{ url = "{self.nowhere}" }}\n' for name in BUILT_IN_UPSTREAMS)
        (self.home / "playhead.toml").write_text(f"[upstreams]\n{overrides}")
        self.env = {"PATH": os.environ["PATH"], "HOME": str(folder), "PLAYHEAD_HOME": str(self.home), "PYTHONUTF8": "1"}

    def configure(self, settings):
        with (self.home / "playhead.toml").open("a") as file:
            file.write(settings)

    def sql(self, query, **env):
        return [tuple(row.values()) for row in json.loads(self.cli("sql", query, "--json", **env).stdout)["rows"]]

    def cli(self, *arguments, exits=0, **env):
        process = self.start(arguments, env, stdout=subprocess.PIPE, stderr=subprocess.PIPE, encoding="utf-8")
        out, err = process.communicate(timeout=PATIENCE * 3)
        assert process.returncode == exits, err
        return subprocess.CompletedProcess(arguments, exits, out, err)

    def record(self, upstream, *command, options=(), exits=0, **env):
        """Records the command into trip.jsonl."""
        urls = dict.fromkeys(("ANTHROPIC_BASE_URL", "GOOGLE_GEMINI_BASE_URL"), upstream.url)
        keys = dict.fromkeys(("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "GEMINI_API_KEY"), KEY)
        env = urls | keys | {"OPENAI_BASE_URL": f"{upstream.url}/v1"} | env
        return self.cli("run", "--save", "trip.jsonl", *options, "--", *command, exits=exits, **env)

    def show(self, name="last"):
        return json.loads(self.cli("show", name, "--json").stdout)

    def start(self, arguments, env=None, **streams):
        return self.spawn([*PLAYHEAD, *map(str, arguments)], env, **streams)

    def spawn(self, command, env=None, **streams):
        env, streams = self.env | (env or {}), {"stdin": subprocess.DEVNULL} | streams
        process = subprocess.Popen(command, cwd=self.folder, env=env, start_new_session=True, **streams)
        self.callback(_end, process)
        return process

    def serve(self, *options, **env):
        log = self.folder / "serve.log"
        with log.open("wb") as output:
            arguments = ["serve", "--port", 0, "--dashboard-port", 0, *options]
            process = self.start(arguments, env, stdout=output, stderr=output)
        wait_for(lambda: "Ctrl-C" in log.read_text() or process.poll() is not None)
        assert process.poll() is None, log.read_text()
        dashboard_port, port = (
            int(re.search(rf"{lead}http://127.0.0.1:(\d+)", log.read_text())[1]) for lead in ("at ", "URL=")
        )
        return Serve(process, log, port, dashboard_port)

    def demo(self):
        log = self.folder / "demo.log"
        with log.open("wb") as output:
            unusable = {"OPENAI_BASE_URL": self.nowhere, "PLAYHEAD_STORE_URL": self.nowhere}
            process = self.start(["demo", "--port", 0, "--dashboard-port", 0], unusable, stdout=output, stderr=output)
        wait_for(lambda: "Ctrl-C" in log.read_text() or process.poll() is not None, 3 * PATIENCE)
        assert process.poll() is None, log.read_text()
        return Serve(process, log, 0, int(re.search(r"at http://127.0.0.1:(\d+)", log.read_text())[1]))

    def files_holding(self, secret):
        found = []
        for folder, _, names in os.walk(self.folder):
            for name in names:
                with contextlib.suppress(FileNotFoundError):
                    found += [name] * (secret.encode() in Path(folder, name).read_bytes())
        return found


def _end(process):
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
