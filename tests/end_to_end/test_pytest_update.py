"""What pytest prints when a request changes, and which tapes `--playhead-update` records."""

import subprocess
import sys

import pytest

from support.http import JSON
from support.processes import KEY
from support.provider import completion, failing

pytestmark = pytest.mark.slow

HELPERS = """
import json, os, time, unittest, urllib.request, pytest

pytestmark = pytest.mark.playhead
PROMPT = f"Be {os.environ.get('STYLE', 'brief')} and kind."

def connect():
    url, key = os.environ["OPENAI_BASE_URL"], os.environ["OPENAI_API_KEY"]
    def ask(text, **more):
        body = json.dumps({"model": "m", "messages": [{"role": "user", "content": text}], **more}).encode()
        headers = {"authorization": f"Bearer {key}", "content-type": "application/json"}
        reply = urllib.request.urlopen(urllib.request.Request(url + "/chat/completions", body, headers))
        return json.load(reply)["choices"][0]["message"]["content"]
    return ask

@pytest.fixture(scope="session")
def ask():
    return connect()
"""
STEADY_AND_CHANGING = """
def test_steady(ask):
    ask("Hello")

def test_changing(ask):
    assert "said" in ask(PROMPT)
"""


class Project:
    """A folder with marked tests, and a provider that echoes each request."""

    def __init__(self, workspace, upstream):
        self.workspace = workspace
        self.provider = upstream(self.echo)

    @staticmethod
    def echo(request):
        return 200, JSON, completion(f"You said: {request.json['messages'][-1]['content']}")

    def write(self, tests):
        (self.workspace.folder / "test_agent.py").write_text(HELPERS + tests, "utf-8")

    def pytest(self, *flags, exits=0, **env):
        self.provider.seen.clear()
        env |= {"OPENAI_BASE_URL": self.provider.url, "OPENAI_API_KEY": KEY}
        command = [sys.executable, "-m", "pytest", "-q", *flags]
        process = self.workspace.spawn(command, env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        output = process.communicate(timeout=180)[0]
        assert process.returncode == exits, output
        return output

    def asked(self):
        return [request.json["messages"][-1]["content"] for request in self.provider.seen]

    def tapes(self):
        return {path.stem: path.read_bytes() for path in self.workspace.folder.glob("tapes/test_agent/*")}


@pytest.fixture
def project(workspace, upstream):
    return Project(workspace, upstream)


def test_a_changed_word_leads_the_failure_and_its_remedy_records_only_that_tape(project):
    project.write(STEADY_AND_CHANGING)
    assert "recorded tapes/test_agent/test_steady.jsonl (new)" in project.pytest(PLAYHEAD_RECORD="update")
    before = project.tapes()

    lines = project.pytest(exits=1, STYLE="concise").splitlines()
    assert lines[3:7] == [
        'playhead: "brief" became "concise" in messages[0].content (step 1)',
        "  - Be brief and kind.",
        "  + Be concise and kind.",
        "If the change is intended, record the tape again: pytest --playhead-update",
    ]
    assert "short test summary" in lines[7]

    output = project.pytest("--playhead-update", "-n", "1", STYLE="concise")
    assert (
        "updated tapes/test_agent/test_changing.jsonl: 1 answer changed\n"
        "  - You said: Be brief and kind.\n"
        "  + You said: Be concise and kind.\n"
        "2 passed in"
    ) in output
    assert project.asked() == ["Be concise and kind."]
    assert project.provider.seen[0].headers["authorization"] == f"Bearer {KEY}"
    assert project.tapes()["test_steady"] == before["test_steady"]


@pytest.mark.parametrize("status", [400, 401])
def test_a_recording_that_fails_keeps_the_tape(project, status):
    project.write("""
def test_swallows(ask):
    try:
        ask(PROMPT)
    except OSError as error:
        error.read()

def test_asserts(ask):
    assert "brief" in ask("Now: " + PROMPT)
""")
    project.pytest("--playhead-update")
    before = project.tapes()
    project.provider.answer = lambda request: (project.echo if b"Now" in request.body else failing(status))(request)
    output = project.pytest("--playhead-update", exits=1, STYLE="concise")
    assert output.count("the new recording did not pass") == 2
    assert "No tape was written." in output
    assert project.tapes() == before


def test_an_update_runs_fixtures_classes_and_subtests_afresh(project):
    project.write("""
@pytest.fixture(scope="module")
def greeting(ask):
    return ask("Greet. " + PROMPT)

def test_first_to_use_the_fixture(greeting):
    assert "said" in greeting

def test_second(greeting, ask):
    ask(PROMPT)

class TestClass:
    def test_method(self, ask):
        assert not hasattr(self, "has_run")
        self.has_run = True
        ask(PROMPT)

class TestUnit(unittest.TestCase):
    def test_case(self):
        with self.subTest():
            connect()(PROMPT)

def test_subtests(ask, subtests):
    with subtests.test():
        ask(PROMPT)

@pytest.mark.skip
def test_skipped_needs_no_tape():
    pass
""")
    project.pytest("--playhead-update")
    assert project.pytest("--playhead-update", STYLE="concise").count("updated tapes/") == 5
    assert len(project.asked()) == 5
    assert "5 passed, 1 skipped" in project.pytest(STYLE="concise")
    assert project.asked() == []


def test_a_number_that_varies_is_cured_by_the_remedy_that_the_failure_names(project):
    test = """
def test_stamped(ask):
    ask("Hello", meta={"create_time": time.time()})
"""
    project.write(f"@pytest.mark.playhead(ignore_paths=['meta.time']){test}")
    project.pytest("--playhead-update")
    remedy = "ignore_paths=['meta.create_time']"
    output = project.pytest(exits=1)
    assert f"\nIf this value varies between runs, add {remedy}" in output
    assert "the ignored path 'meta.time' matches nothing" in output
    project.write(f"@pytest.mark.playhead({remedy}){test}")
    project.pytest()


def test_other_scripts_replay_in_an_ascii_locale(project):
    project.write("@pytest.mark.playhead('磁带.jsonl')\ndef test_hello(ask):\n    ask('你好')\n")
    project.pytest("--playhead-update")
    assert "1 passed" in project.pytest(LC_ALL="C", PYTHONUTF8="0", PYTHONCOERCECLOCALE="0")


def test_a_mistyped_mode_is_refused(project):
    assert "PLAYHEAD_RECORD is 'yes'. Set it to none, update or all." in project.pytest(exits=4, PLAYHEAD_RECORD="yes")
