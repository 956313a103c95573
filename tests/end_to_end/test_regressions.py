"""From a recorded run to a suite, a comparison and a pytest test, through real processes."""

import json
import subprocess
import sys
from xml.etree import ElementTree

import pytest

import playhead
from playhead.config.home import Home
from playhead.recorder.on_demand import current_store
from playhead.schemas.settings import Config
from support.builders import save_tape
from support.processes import KEY, PLAYHEAD, SMALL_AGENT, support_program
from support.provider import failing, in_turns, model, says
from support.stories import BOOK, WEATHER, trip

pytestmark = pytest.mark.slow

LEAKED = "ghp_" + "a1B2" * 9
TESTS = """
import os, unittest, openai, pytest

@pytest.fixture(scope="session")
def client():
    return openai.OpenAI()

@pytest.fixture
def anyio_backend():
    return "asyncio"

def ask(client, text):
    return client.chat.completions.create(model="m", messages=[{"role": "user", "content": text}])

@pytest.mark.playhead
@pytest.mark.parametrize("text", ["a/b", "a b"])
def test_sync(client, text):
    try:
        ask(client, text + os.environ.get("MORE", ""))
    except openai.BadRequestError:
        pass

@pytest.mark.playhead("own.jsonl")
@pytest.mark.anyio
async def test_async():
    assert "Rome" in (await ask(openai.AsyncOpenAI(), "c")).choices[0].message.content

def test_unmarked(client):
    assert "PLAYHEAD_URL" not in os.environ
    if str(client.base_url).endswith("/openai/"):
        with pytest.raises(openai.APIConnectionError):
            ask(client.with_options(max_retries=0), "d")

@pytest.mark.playhead("failing.jsonl")
@pytest.mark.xfail
class TestUnit(unittest.TestCase):
    def test_failing(self):
        self.assertEqual(ask(openai.OpenAI(), "e"), None)
"""


def test_a_run_becomes_a_clean_case_that_fails_on_a_change_and_is_updated(workspace, upstream):
    provider = upstream(says("Hello <ada>"))
    suite = workspace.folder / "suite.toml"
    workspace.record(provider, *SMALL_AGENT, f"Use {LEAKED}", "ada@example.com")
    suite.write_text("# ours\n")
    output = workspace.cli("export", "last", "--suite", suite).stderr
    assert "--redact email" in output
    [tape] = (workspace.folder / "tapes").iterdir()
    assert LEAKED not in tape.read_text() + suite.read_text()
    assert suite.read_text()[:7] == "# ours\n"
    assert "1 case: 1 passed" in workspace.cli("test", suite).stdout

    suite.write_text(suite.read_text().replace("ada@example.com", "Bye") + 'text_contains = "Hello"\n')
    assert "add --update" in workspace.cli("test", suite, "--junit", "junit.xml", exits=1).stdout
    assert "+ Bye" in ElementTree.parse(workspace.folder / "junit.xml").find(".//failure").text

    provider.answer = failing(503)
    (workspace.folder / "new.toml").write_text(
        f'case = [{{ tape = "new.jsonl", command = {json.dumps([*SMALL_AGENT, "Hi"])} }}]'
    )
    workspace.cli("test", "new.toml", "--update", exits=3, OPENAI_BASE_URL=provider.url, OPENAI_API_KEY=KEY)
    assert not (workspace.folder / "new.jsonl").exists()

    before = tape.read_bytes()
    provider.answer = says("Wrong")
    workspace.cli("test", suite, "--update", exits=1, OPENAI_BASE_URL=provider.url)
    assert tape.read_bytes() == before
    provider.answer = says(f"Hello {LEAKED}")
    assert "1 updated" in workspace.cli("test", suite, "--update", OPENAI_BASE_URL=provider.url).stdout
    provider.seen.clear()
    replay = playhead.read_tape(tape).replay(
        [*SMALL_AGENT, "Use " + "[playhead:redacted]", "Bye"], env=workspace.env, cwd=workspace.folder
    )
    assert replay.passed is True
    assert replay.stdout == "Hello [playhead:redacted]\n" * 2
    assert provider.seen == []


def test_a_suite_on_another_model_with_an_idle_mock_and_a_case_that_hangs(workspace, upstream):
    save_tape(trip(), workspace.folder / "trip.jsonl")
    (workspace.folder / "mocks.toml").write_text('mock = [{ tool = "refund", result = "no" }]')
    hangs = json.dumps([sys.executable, "-c", "import signal; signal.pause()"])
    (workspace.folder / "suite.toml").write_text(f"""case = [
        {{ tape = "trip.jsonl", calls = ["book_hotel"] }},
        {{ tape = "trip.jsonl", mocks = "mocks.toml" }},
        {{ tape = "trip.jsonl", command = {hangs}, timeout_seconds = 1 }},
        {{ tape = "trip.jsonl", command = ["true"], must_match = false, never_calls = ["refund"] }},
    ]""")
    live = ["--model", "up/m", "--upstream", f"up={upstream(in_turns(WEATHER, BOOK)).url}"]
    workspace.cli("test", "suite.toml", *live, "--report", "report.json", exits=1)
    cases = json.loads((workspace.folder / "report.json").read_text())["cases"]
    assert [(one["name"], [text[:24] for text in one["failures"]]) for one in cases] == [
        ("trip", []),
        ("trip (2)", ["the mock of refund never"]),
        ("trip (3)", ["the replay had not ended"]),
        ("trip (4)", ["the replay saw no call o"]),
    ]


def test_a_suite_with_other_scripts_runs_in_an_ascii_locale(workspace, upstream):
    agent = [sys.executable, "-X", "utf8", *SMALL_AGENT[1:]]
    workspace.record(upstream(says("你好")), *agent, "问题")
    (workspace.folder / "trip.jsonl").rename(workspace.folder / "磁带.jsonl")
    (workspace.folder / "目录").mkdir()
    (workspace.folder / "检查.py").write_text("def check(replay): return True")
    (workspace.folder / "suite.toml").write_text(
        f"command = {json.dumps([*agent, '{input}'])}\n"
        'case = [{ tape = "磁带.jsonl", cwd = "目录", python = "检查.py:check", text_contains = "你好" }]',
        "utf-8",
    )
    ascii_locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert "1 case: 1 passed" in workspace.cli("test", "suite.toml", "--report", "report.json", **ascii_locale).stdout
    assert json.loads((workspace.folder / "report.json").read_bytes())["cases"][0]["tape"] == "磁带.jsonl"


def test_a_case_adds_its_ignored_paths_to_the_suites(workspace, upstream):
    workspace.record(upstream(says("Hi")), *SMALL_AGENT, "One")
    (workspace.folder / "suite.toml").write_text(
        f"command = {json.dumps([*SMALL_AGENT, 'Two'])}\nignore_paths = ['model']\n"
        "case = [{ tape = 'trip.jsonl', ignore_paths = ['messages[*].content'] }, "
        "{ tape = 'trip.jsonl', ignore_paths = ['x'] }]"
    )
    done = workspace.cli("test", "suite.toml", exits=1)
    assert "2 cases: 1 passed, 1 failed" in done.stdout
    assert "the ignored path 'x' matches nothing" in done.stderr


def test_a_comparison_leaves_out_replays_is_stored_and_leads_to_a_diff(workspace, upstream):
    workspace.record(upstream(says("Yes")), *SMALL_AGENT, "Well?", options=["--tag", "set=a"])
    up = upstream(says("No"))
    live = ["--model", "up/m", "--upstream", f"up={up.url}"]
    assert "0 same, 3 different" in workspace.cli("replay", "last", *live, "--repeat", 3, exits=1).stderr
    assert "1 call" in workspace.cli("compare", *live, "--dry-run").stdout
    assert len(up.seen) == 3
    output = workspace.cli("compare", *live, exits=1).stdout
    assert "Replayed 1 run on up/m. It did something different." in output
    assert "the model's text\n  - Yes\n  + No" in workspace.cli(*output.split()[-3:]).stdout
    with current_store(Home(workspace.home), Config()) as database:
        kinds = database.query(
            "SELECT kind, count() FROM events FINAL WHERE kind IN ('comparison', 'replay') GROUP BY 1 ORDER BY 1"
        )
    assert kinds == [(b"comparison", 1), (b"replay", 4)]


def test_the_pytest_plugin_records_and_replays(workspace, upstream):
    def run(*flags, **env):
        process = workspace.spawn(
            [sys.executable, "-m", "pytest", "-q", *flags], env, stdout=subprocess.PIPE, text=True
        )
        return process.communicate(timeout=180)[0]

    (workspace.folder / "test_agent.py").write_text(TESTS)
    provider = upstream(model)
    assert "4 passed" in run("--playhead-record", OPENAI_BASE_URL=provider.url, OPENAI_API_KEY=KEY)
    assert len(list(workspace.folder.glob("tapes/test_agent/*"))) == 2
    assert workspace.files_holding(KEY) == []
    output = run("-n", "1", MORE="!")
    assert "2 failed, 2 passed" in output, output
    assert "+ a b!" in output, output
    assert len(provider.seen) == 4, output
    assert not (workspace.folder / "failing.jsonl").exists()


def test_the_plugin_imports_nothing_more_until_a_test_is_marked():
    code = "import pytest, sys; old = set(sys.modules); import playhead.evals.suites.pytest_plugin\n"
    code += "print(*set(sys.modules) - old)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert sorted(loaded) == [
        "playhead",
        *(f"playhead.evals{name}" for name in ("", ".suites", ".suites.pytest_plugin")),
    ]


@pytest.mark.parametrize("transport", ["stdio", "sse"])
def test_a_fork_starts_an_mcp_session_at_its_first_live_call(workspace, transport):
    effects, server = workspace.folder / "effects.txt", support_program("mcp_server")
    command, via, env = [*support_program("mcp_client"), "legacy"], [], {}
    if transport == "stdio":
        command += [*PLAYHEAD, "mcp", "trip", "--", *server, effects, "stdio"]
    else:
        process = workspace.spawn([*server, effects, transport], stdout=subprocess.PIPE, text=True)
        via, env = ["--via", "MCP_URL"], {"MCP_URL": f"http://127.0.0.1:{process.stdout.readline().strip()}/mcp"}
    workspace.cli("run", "--save", "trip.jsonl", *via, "--", *command, UNPAID="1", **env)
    effects.unlink()
    fork = ["--live-from", "miss", "--mock", "book_hotel=booked", "--save", "fork.jsonl"]
    done = workspace.cli("replay", "trip.jsonl", *fork, "--", *command, PAGES="2", **env)
    assert "booked, error False, []\nbrochure: éé, error False, []\nasked: Pay now?\npay: paid 90" in done.stdout
    assert effects.read_text().split() == [*["started"] * (transport == "stdio"), "brochure", "pay"]
    effects.unlink()
    assert workspace.cli("replay", "fork.jsonl", "--", *command, PAGES="2").stdout == done.stdout
    assert not effects.exists()
