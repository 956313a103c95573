"""Runs the examples of the README and the docs, page by page. docs/development.md has the rules."""

import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest

from playhead.schemas.settings import BUILT_IN_UPSTREAMS
from support.clickhouse_server import store_url
from support.http import JSON, PATIENCE, Upstream
from support.manual import PAGES, ROOT, Block, blocks_of
from support.processes import KEY, Workspace
from support.provider import call, completion

pytestmark = pytest.mark.slow

# A block with one of these commands is left out, and may then have no command of Playhead's own.
NOT_RUN = {
    r"^docker ": "needs Docker",
    r"^(\S*/)?(pip|uv|apt-get) ": "installs packages",
    r"^(\w+=\S+ )*make ": "installs packages, and runs these tests",
    r"\bbenchmarks\b": "takes minutes, and wants a quiet machine",
}
ADDRESS = re.compile(r"https?://(\S*@clickhouse[\w.:/]+|[\w.:@-]+)")  # a store's has its database


def is_run(block):
    if block.language != "sh":
        return block.language == "python" or bool(block.file)
    if not any(re.search(pattern, line) for pattern in NOT_RUN for line in block.commands):
        return True
    assert not any(line.startswith("playhead ") for line in block.commands), f"split this block:\n{block.text}"
    return False


def travel_model(request):
    """Looks at the weather, books, and answers; as Chat Completions or as Anthropic's Messages."""
    if not request.path.endswith(("/completions", "/messages")):
        return 200, JSON, {}
    body = request.json
    turn = sum(message["role"] == "assistant" for message in body["messages"])
    tools = ["get_weather", "book_hotel"][turn : turn + 1] if body.get("tools") else []
    answer = "You have a room in Rome."
    if request.path.endswith("/completions"):
        return 200, JSON, completion(None if tools else answer, [*map(call, tools)], body["model"])
    uses = [{"type": "tool_use", "id": call()["id"], "name": name, "input": {"city": "Rome"}} for name in tools]
    reply = {"type": "message", "role": "assistant", "model": body["model"]}
    usage = {"input_tokens": 100, "output_tokens": 10}
    return 200, JSON, reply | {"content": uses or [{"type": "text", "text": answer}], "usage": usage}


class Reader(Workspace):
    """Someone who types in a page's examples, with every provider and service on loopback."""

    def __init__(self, folder, provider):
        super().__init__(folder)
        self.provider, self.served, self.store = provider, None, None
        urls = {name: provider.url + "/v1" * url.endswith("/v1") for name, url in BUILT_IN_UPSTREAMS.items()}
        (self.home / "playhead.toml").write_text("".join(f'upstreams.{n}.url = "{url}"\n' for n, url in urls.items()))
        self.env |= dict.fromkeys(("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "MISTRAL_API_KEY"), KEY) | {
            "PATH": f"{Path(sys.executable).parent}:{self.env['PATH']}",
            "OPENAI_BASE_URL": urls["openai"],
            "https_proxy": self.nowhere,  # for a client that falls back on its provider's own address
        }

    def follow(self, block):
        if block.file and "$PLAYHEAD_HOME" in block.file:
            pass  # it would take the place of the loopback upstreams; tests/test_docs.py loads it
        elif block.file:
            (self.folder / block.file).write_text(self._on_loopback(block.text), "utf-8")
        elif block.language == "sh":
            for line in block.commands:
                self.type(line)
        else:
            (self.folder / "example.py").write_text(self._on_loopback(block.text), "utf-8")
            self.type("python example.py")

    def type(self, line):
        """What the line exports stays for the next."""
        if re.match(r"playhead serve\b", line):
            self._start(shlex.split(line, comments=True)[2:])
            return
        assert not re.search(r"playhead (serve|demo)\b", line), "only a plain `playhead serve` can be kept up"
        line = line.replace("playhead doctor", "playhead doctor --port 0 --dashboard-port 0")  # 7410 may be in use
        script = f'{self._on_loopback(line)}\ncode=$?; env -0 > "$HOME/exported"; exit $code'
        with (log := self.folder / "said.log").open("wb") as said:
            code = self.spawn(["bash", "-o", "pipefail", "-c", script], stdout=said, stderr=said).wait(3 * PATIENCE)
        expected = re.search(r"# exits with (\d+)", line)
        assert code == (int(expected[1]) if expected else 0), f"$ {line}\n{log.read_text('utf-8')}"
        self.env = dict(one.split("=", 1) for one in (self.folder / "exported").read_text().split("\0") if one)

    def _start(self, words):
        flags = [ADDRESS.sub(self.provider.url, word).replace("0.0.0.0", "127.0.0.1") for word in words]
        before = self.served
        self.stop()
        self.served = self.serve(*flags)
        if before:  # for a reader, the port stays the same
            self.env = {
                name: text.replace(f":{before.port}", f":{self.served.port}") for name, text in self.env.items()
            }

    def stop(self):
        if served := self.served:
            self.served = None
            assert served.stop() == 0, served.log.read_text()

    def _on_loopback(self, text):
        code = "\n".join(line.partition("  # ")[0] for line in text.split("\n"))
        return ADDRESS.sub(lambda found: self._stand_in_for(found[0]), code)

    def _stand_in_for(self, address):
        if "clickhouse" in address:
            self.store = self.store or self.enter_context(store_url(self.folder))
            return self.store
        if not address.endswith((":7410", ":7411", "//playhead.example.com")):
            return self.provider.url
        self.served = self.served or self.serve()
        return f"http://127.0.0.1:{self.served.dashboard_port if address.endswith(':7411') else self.served.port}"


@pytest.fixture(scope="module")
def provider():
    with Upstream(travel_model) as provider:
        yield provider


@pytest.fixture(scope="module")
def project(tmp_path_factory, provider):
    """What every page starts from: the agent, a labelled run, a run with its tape, and last a crash."""
    with Reader(tmp_path_factory.mktemp("project"), provider) as reader:
        shutil.copy(ROOT / "tests" / "support" / "trip_agent.py", reader.folder / "agent.py")
        reader.type("OPENAI_BASE_URL=http://127.0.0.1:7410/r/ticket-42/openai python agent.py")
        reader.stop()
        reader.type("playhead run --save trip.jsonl --tag flow=booking -- python agent.py")
        reader.type("CRASH_AT=book_hotel playhead run --tag user=42 -- python agent.py  # exits with 1")
        reader.type("playhead runs")  # stores them once, for all pages
    return reader.folder


@pytest.fixture
def reader(tmp_path, project, provider):
    with Reader(tmp_path, provider) as reader:
        shutil.copytree(project, tmp_path, symlinks=True, dirs_exist_ok=True)
        yield reader


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_examples_run(reader, page):
    for block in filter(is_run, blocks_of(page)):
        reader.follow(block)
    reader.stop()


@pytest.mark.parametrize(
    "block",
    [
        Block("sh", "playhead --version\nplayhead runs --no-such-flag\n"),
        Block("sh", "playhead --version    # exits with 1\n"),
        Block("sh", "false | cat\n"),
        Block("python", "import playhead\n\nplayhead.no_such_name\n"),
    ],
)
def test_a_wrong_example_fails(reader, block):
    assert is_run(block)
    with pytest.raises(AssertionError):
        reader.follow(block)
