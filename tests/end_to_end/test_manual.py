"""Follows each written page of the manual as a reader would, block by block.

The README and the tutorial start with a copy of examples/tutorial. Every other page starts with the agent as the
tutorial fixes it, its `trip.jsonl`, and three stored runs, of which the last is the tutorial's crash. Every address in
an example is replaced by a server on loopback. The guide to coding agents gets the real clients, and a project.

- `sh`: each command must exit with 0, or with the N of a comment `# exits with N`. `playhead serve` stays up.
- `console`: the same for each line that starts with `$`, and its output must be the lines below it. Ids, times and
  durations may differ, and a line `...` stands for any lines. `make docs-output` writes in the real output.
  A command that samples a model ends with the comment `# counts vary`, and its counts may differ too.
- `toml` or `python` that starts with a comment such as `# suite.toml`: it is written to that file.
- `js`: the same, with a comment such as `// agent.mjs`. The page gets the npm package and the clients.
- `csv`: it is written to tasks.csv.
- Any other `python`: it is run.
- `diff`: it is applied to agent.py.
- `text`, `json` and `sql` are not run here. The tests of `playhead sql` run the queries of docs/sql.md.
"""

import json
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from playhead.schemas.settings import BUILT_IN_UPSTREAMS
from support.clickhouse_server import store_url
from support.coding_agents import CodingModel, create_project, quiet_environment, skip_without_bubblewrap
from support.http import JSON, PATIENCE, Upstream
from support.manual import ROOT, WRITTEN_PAGES, Block, Example, read_blocks, write_examples
from support.npm_clients import NPM_OFFLINE
from support.ollama_server import scripted_ollama
from support.processes import KEY, Workspace

pytestmark = pytest.mark.slow

TUTORIAL_FILES = ROOT / "examples" / "tutorial"
ADDRESS = re.compile(r"https?://(\S*@clickhouse[\w.:/]+|[\w.:@-]+)")  # a store's address includes its database
# A block with one of these commands is skipped, so it may not have a command of Playhead's own.
NOT_RUN = {
    r"^docker ": "needs Docker",
    r"^(\S*/)?(pip|uv|npm|apt-get) ": "installs packages",
    r"^make ": "installs packages, and runs these tests",
}

complete = runpy.run_path(str(TUTORIAL_FILES / "model.py"))["complete"]


def scripted_provider(request):
    """Serve the tutorial's model through Chat Completions and Anthropic's Messages. The model smollm2 is down."""
    if request.path == "/api/chat":
        return scripted_ollama(request)
    if not request.path.endswith(("/completions", "/messages")):
        return 200, JSON, {}
    if request.json["model"] == "smollm2":
        return 503, JSON, {"error": {"message": "Loading model"}}
    if request.path.endswith("/messages"):
        return 200, JSON, complete_as_anthropic(request.json)
    return 200, JSON, complete(request.json)


def complete_as_anthropic(body):
    messages = [{"role": "system", "content": json.dumps(body["system"])}]
    for message in body["messages"]:
        for block in message["content"]:
            if block["type"] == "tool_result":
                messages.append({"role": "tool", "content": block["content"]})
            else:
                messages.append({"role": message["role"], "content": block.get("text")})
    completion = complete({"model": body["model"], "messages": messages})
    message = completion["choices"][0]["message"]
    block = {"type": "text", "text": message["content"]}
    for call in message.get("tool_calls", []):
        arguments = json.loads(call["function"]["arguments"])
        block = {"type": "tool_use", "id": call["id"], "name": call["function"]["name"], "input": arguments}
    usage = {"input_tokens": completion["usage"]["prompt_tokens"], "output_tokens": 20}
    return {"type": "message", "role": "assistant", "model": body["model"], "content": [block], "usage": usage}


def is_skipped(block):
    if not any(re.search(pattern, line) for pattern in NOT_RUN for line in block.commands):
        return False
    assert not any(line.startswith("playhead ") for line in block.commands), f"split this block:\n{block.text}"
    return True


class Reader(Workspace):
    """Someone who types in a page's examples, with every provider and service on loopback."""

    def __init__(self, folder, provider):
        super().__init__(folder)
        self.provider_url = provider.url
        self.current_folder = folder
        self.served = None
        self.store_url = None
        self.real_examples = []  # a list for each `console` block
        self.wrong_outputs = []
        upstreams = dict.fromkeys(BUILT_IN_UPSTREAMS, provider.url) | {"openai": f"{provider.url}/v1"}
        settings = [f'upstreams.{name}.url = "{url}"\n' for name, url in upstreams.items()]
        (self.home / "playhead.toml").write_text("".join(settings))
        self.env |= dict.fromkeys(("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "MISTRAL_API_KEY"), KEY)
        self.env |= {
            "PATH": f"{Path(sys.executable).parent}:{self.env['PATH']}",
            "OPENAI_BASE_URL": upstreams["openai"],
            "https_proxy": self.nowhere,  # in case a client falls back on its provider's real address
        }

    def follow(self, block):
        if block.file:
            self._write(block.file, block.text)
        elif block.language == "python":
            self._write("example.py", block.text)
            self.type("python example.py")
        elif block.language == "diff":
            self._edit_agent(block.text)
        elif block.language == "console":
            self.real_examples.append([self._try_example(example) for example in block.examples])
        elif block.text.startswith("make demo"):
            self._enter_demo()
        elif block.text.startswith("pip install"):
            self._leave_demo()
        elif block.language == "sh" and not is_skipped(block):
            for line in block.commands:
                self.type(line)

    def type(self, line):
        """Run one line in a shell, and return its output. What it exports stays for the next line."""
        if line.startswith("playhead serve"):
            self._start_serve(shlex.split(line, comments=True)[2:])
            return ""
        if line.startswith("python model.py"):
            self._start_model()
            return ""
        if line == "playhead demo":
            self._enter_demo()
            return ""
        assert not re.search(r"playhead (serve|demo)\b", line), "only a plain `playhead serve` can be kept up"
        command = self._on_loopback(line)
        command = command.replace("playhead doctor", "playhead doctor --port 0 --dashboard-port 0")  # 7410 may be taken
        script = (
            f'cd {shlex.quote(str(self.current_folder))}\n{command}\ncode=$?; env -0 > "$HOME/exported"; exit $code'
        )
        log = self.folder / "output.log"
        with log.open("ab") as file:
            file.truncate(0)
            shell = self.spawn(["bash", "-o", "pipefail", "-c", script], stdout=file, stderr=file)
        exit_code = shell.wait(3 * PATIENCE)
        output = log.read_text("utf-8")
        expected = re.search(r"# exits with (\d+)", line)
        assert exit_code == (int(expected[1]) if expected else 0), f"$ {line}\n{output}"
        variables = (self.folder / "exported").read_text().split("\0")
        self.env = dict(variable.split("=", 1) for variable in variables if variable)
        return output

    def enter_coding_project(self, npm_clients):
        """Move to a repository whose test fails, with Claude Code and Codex on PATH."""
        skip_without_bubblewrap()
        self.current_folder = create_project(self.folder / "calc")
        model = self.enter_context(Upstream(CodingModel(self.current_folder)))
        self.env |= quiet_environment(self.folder, self.nowhere)
        self.env |= {"ANTHROPIC_BASE_URL": model.url, "OPENAI_BASE_URL": f"{model.url}/v1"}
        self.env["PATH"] = f"{npm_clients.claude.parent}:{self.env['PATH']}"

    def stop_serve(self):
        if self.served:
            assert self.served.stop() == 0, self.served.log.read_text()
            self.served = None

    def _enter_demo(self):
        self.stop_serve()
        self.served = self.demo()
        self.env["PLAYHEAD_HOME"] = str(self.home / "demo")  # as the demo tells its reader to
        del self.env["OPENAI_BASE_URL"]

    def _leave_demo(self):
        """Move to the agent's own environment, into which the reader has just installed Playhead."""
        self.stop_serve()
        self.env |= {"PLAYHEAD_HOME": str(self.home), "OPENAI_BASE_URL": f"{self.provider_url}/v1"}

    def _write(self, name, text):
        # The home's settings would replace the loopback upstreams. tests/docs loads that example instead.
        if "$PLAYHEAD_HOME" not in name:
            (self.folder / name).write_text(self._on_loopback(text), "utf-8")

    def _edit_agent(self, diff):
        lines = diff.splitlines(keepends=True)
        old = "".join(line[1:] for line in lines if not line.startswith("+"))
        new = "".join(line[1:] for line in lines if not line.startswith("-"))
        agent = self.folder / "agent.py"
        assert old in agent.read_text()
        agent.write_text(agent.read_text().replace(old, new))

    def _try_example(self, example):
        output = self._as_a_reader_sees(self.type(example.command))
        lines = [line.rstrip() for line in output.splitlines()]
        if not example.matches(lines):
            self.wrong_outputs.append(f"$ {example.command}\n{output}")
        return Example(example.command, example.excerpt(lines))

    def _as_a_reader_sees(self, output):
        output = output.replace(self.provider_url, "http://127.0.0.1:8080")
        return output.replace(f"{self.folder}/", "")

    def _start_model(self):
        model = self.spawn(["python", "model.py", "0"], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True)
        self.provider_url = ADDRESS.search(model.stdout.readline())[0]

    def _start_serve(self, words):
        options = [ADDRESS.sub(self.provider_url, word).replace("0.0.0.0", "127.0.0.1") for word in words]
        previous = self.served
        self.stop_serve()
        self.served = self.serve(*options)
        if previous:  # a reader's port stays the same
            for name, value in self.env.items():
                self.env[name] = value.replace(f":{previous.port}", f":{self.served.port}")

    def _on_loopback(self, text):
        without_comments = "\n".join(line.partition("  # ")[0] for line in text.split("\n"))
        return ADDRESS.sub(lambda address: self._stand_in_for(address[0]), without_comments)

    def _stand_in_for(self, address):
        if "clickhouse" in address:
            self.store_url = self.store_url or self.enter_context(store_url(self.folder))
            return self.store_url
        if not address.endswith((":7410", ":7411", "//playhead.example.com")):
            return self.provider_url
        self.served = self.served or self.serve()
        port = self.served.dashboard_port if address.endswith(":7411") else self.served.port
        return f"http://127.0.0.1:{port}"


@pytest.fixture(scope="module")
def provider():
    with Upstream(scripted_provider) as provider:
        yield provider


@pytest.fixture(scope="module")
def project(tmp_path_factory, provider):
    """The folder that the guides start from."""
    fix = next(block for block in read_blocks(ROOT / "docs" / "tutorial.md") if block.language == "diff")
    with Reader(tmp_path_factory.mktemp("project"), provider) as reader:
        shutil.copy(TUTORIAL_FILES / "agent.py", reader.folder)
        reader.follow(fix)
        labelled = "http://127.0.0.1:7410/r/ticket-42"
        reader.type(f"PLAYHEAD_URL={labelled} OPENAI_BASE_URL={labelled}/openai python agent.py")
        reader.stop_serve()
        reader.type("playhead run --save trip.jsonl --tag flow=booking -- python agent.py")
        shutil.copy(TUTORIAL_FILES / "agent.py", reader.folder)
        reader.type("playhead run --tag user=42 -- python agent.py  # exits with 1")
        reader.follow(fix)
        reader.type("playhead runs")  # stores the runs once, for all pages
    return reader.folder


@pytest.fixture
def reader(tmp_path, provider):
    with Reader(tmp_path, provider) as reader:
        yield reader


@pytest.mark.parametrize("page", WRITTEN_PAGES, ids=lambda page: page.stem)
def test_the_examples_run_and_print_what_the_page_shows(request, reader, project, page):
    start = TUTORIAL_FILES if page.stem in ("README", "tutorial") else project
    shutil.copytree(start, reader.folder, symlinks=True, dirs_exist_ok=True)
    if any(block.language == "js" for block in read_blocks(page)):
        modules = request.getfixturevalue("npm_clients").link_into(reader.folder)
        (modules / "playhead").symlink_to(ROOT / "typescript")
        reader.env |= NPM_OFFLINE
    if page.stem == "coding-agents":
        reader.enter_coding_project(request.getfixturevalue("npm_clients"))
    for block in read_blocks(page):
        reader.follow(block)
    reader.stop_serve()

    if reader.wrong_outputs and os.environ.get("PLAYHEAD_TEST_REFRESH"):
        write_examples(page, reader.real_examples)
        return
    assert not reader.wrong_outputs, "\n".join(["If this is right, run `make docs-output`.", *reader.wrong_outputs])


@pytest.mark.parametrize(
    "block",
    [
        Block("sh", "playhead --version\nplayhead runs --no-such-flag\n"),
        Block("sh", "playhead --version    # exits with 1\n"),
        Block("sh", "false | cat\n"),
        Block("console", "$ false\n"),
        Block("python", "import playhead\n\nplayhead.no_such_name\n"),
    ],
)
def test_an_example_that_does_not_work_fails(reader, block):
    with pytest.raises(AssertionError):
        reader.follow(block)


@pytest.mark.parametrize(
    ("shown", "is_right"),
    [
        ("one 12 ms\ntwo\nthree\n", True),
        ("...\nthree\n", True),
        ("...\ntwo\n...\n", True),
        ("...\ntoo\n...\n", False),
        ("one 1.5 s\ntwo\n", False),
        ("one 1.5 s\n...\nfour\n", False),
    ],
)
def test_shown_output_must_match_real_output(reader, shown, is_right):
    reader.follow(Block("console", f"$ printf 'one 1.5 s\\ntwo\\nthree\\n'\n{shown}"))
    assert (not reader.wrong_outputs) == is_right


def test_counts_may_vary_but_a_step_may_not():
    example = Example("playhead why last --prove  # counts vary", ["Step 8: 4 of 8 replays passed"])
    assert example.matches(["Step 8: 5 of 11 replays passed"])
    assert not example.matches(["Step 10: 4 of 8 replays passed"])
