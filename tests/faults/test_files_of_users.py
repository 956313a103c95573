"""No file of a user's is lost to an output, and no input file can exhaust the machine."""

import signal
import subprocess
import sys
import zipfile

import psutil
import pytest

from playhead.formats import backup
from playhead.formats.files import read_lines, read_toml
from playhead.formats.tape import check_tape_path
from playhead.schemas.errors import PlayheadError
from support.builders import exchange, recording_of, save_tape
from support.http import PATIENCE, wait_for
from support.processes import KEY, SMALL_AGENT
from support.provider import completion, question, says

pytestmark = pytest.mark.slow


@pytest.fixture
def tape(workspace):
    save_tape(recording_of(exchange(question(), completion("Hi"))), path := workspace.folder / "trip.jsonl")
    return path


@pytest.mark.parametrize("name", ["tasks.jsonl", "package.json", "backup.tape", "agent.py"])
def test_a_tape_does_not_replace_another_kind_of_file(tmp_path, name):
    (tmp_path / name).write_text('{"input": "What is a playhead-tape?"}\n')
    with pytest.raises(PlayheadError, match="exists and is not a tape"):
        check_tape_path(tmp_path / name)


@pytest.mark.parametrize(("start", "encoding"), [("", "utf-16"), ("\n", "utf-8-sig"), ("<<<<<<< HEAD\n", "utf-8")])
def test_a_tape_replaces_an_earlier_tape_in_any_encoding(workspace, upstream, tape, start, encoding):
    tape.write_text(start + tape.read_text(), encoding)
    workspace.record(upstream(says("A new answer")), *SMALL_AGENT, "Hello")
    assert "A new answer" in tape.read_text()


def test_a_file_that_the_command_has_written_is_not_replaced(workspace, upstream):
    script = 'echo results > trip.jsonl; exec "$@"'
    done = workspace.record(upstream(says("Hi")), "sh", "-c", script, "sh", *SMALL_AGENT, "Hello", exits=2)
    assert "The run is kept: playhead export" in done.stderr
    assert (workspace.folder / "trip.jsonl").read_text() == "results\n"


def test_a_report_does_not_replace_any_tape(workspace, tape):
    (other := workspace.folder / "other.jsonl").write_bytes(tape.read_bytes())
    assert "would replace a tape" in workspace.cli("replay", tape, "--report", other, "--", "true", exits=2).stderr


HANDLES_CTRL_C = """
import pathlib, runpy, signal, sys, time
signal.signal(signal.SIGINT, lambda *_: sys.exit(0))
sys.argv = sys.argv[1:]
try:
    runpy.run_path(sys.argv[0])
except SystemExit:
    pathlib.Path("waiting").touch()
    time.sleep(60)
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("command", [["run"], ["replay", "source.jsonl", "--live-from", "1"]])
def test_an_interrupted_run_leaves_the_earlier_tape(workspace, upstream, tape, command, number):
    (workspace.folder / "source.jsonl").write_bytes(whole := tape.read_bytes())
    agent = [sys.executable, "-P", "-c", HANDLES_CTRL_C, SMALL_AGENT[-1], "Hello"]
    env = {"OPENAI_BASE_URL": upstream(says("Hi")).url, "OPENAI_API_KEY": KEY}
    process = workspace.start([*command, "--save", tape, "--", *agent], env, stderr=subprocess.PIPE, text=True)
    wait_for((workspace.folder / "waiting").exists)
    process.send_signal(number)
    assert "was interrupted" in process.communicate(timeout=PATIENCE)[1]
    assert tape.read_bytes() == whole


@pytest.mark.parametrize(
    ("command", "ending"), [("run", "kill"), ("run", "terminate"), ("replay", "kill"), ("test", "kill")]
)
def test_a_command_and_its_orphans_end_when_playhead_is_killed(workspace, tape, command, ending):
    agent = ["sh", "-c", "(sleep 600 & echo $! > pid.tmp); mv pid.tmp pid; sleep 600"]
    (workspace.folder / "suite.toml").write_text(f"command = {agent}\n[[case]]\ntape = 'trip.jsonl'\n")
    arguments = {"run": ["--", *agent], "replay": [tape, "--", *agent], "test": ["suite.toml"]}
    process = workspace.start([command, *arguments[command]])
    wait_for((workspace.folder / "pid").exists)
    grandchild = psutil.Process(int((workspace.folder / "pid").read_text()))
    getattr(process, ending)()

    def has_ended():
        try:
            return grandchild.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    assert wait_for(has_ended)


DEEP_TOML = {
    "arrays": "a = " + "[" * 50_000 + "]" * 50_000,
    "tables": "a = " + "{b = " * 200 + "1" + "}" * 200,
    "a dotted key": "a." * 200_000 + "a = 1",
    "a header": "[" + "'a'." * 200_000 + "a]",
}


@pytest.mark.parametrize("kind", DEEP_TOML)
def test_deeply_nested_toml_is_refused(tmp_path, kind):
    (tmp_path / "deep.toml").write_text(DEEP_TOML[kind])
    with pytest.raises(PlayheadError, match="nested more than 100 levels"):
        read_toml(tmp_path / "deep.toml")


@pytest.mark.parametrize("endless", [["yes", ""], ["yes", "x" * 1000], ["sh", "-c", "yes | tr -d '\n'"]])
def test_an_endless_pipe_is_refused(tmp_path, endless):
    with subprocess.Popen(endless, stdout=subprocess.PIPE) as source, pytest.raises(PlayheadError, match="limit"):
        sum(1 for _ in read_lines(tmp_path / f"/dev/fd/{source.stdout.fileno()}"))


@pytest.mark.parametrize("file", ["/dev/zero", "huge"])
@pytest.mark.parametrize(
    "command",
    [
        "test FILE",
        "show FILE",
        "experiment FILE",
        "run --config FILE -- true",
        "replay trip.jsonl --mocks FILE -- true",
        "replay trip.jsonl --model recorded --system FILE",
    ],
)
def test_an_endless_or_huge_file_exits_with_2(workspace, tape, command, file):
    with (workspace.folder / "huge").open("wb") as sparse:
        sparse.truncate(2**35)
    said = workspace.cli(*command.replace("FILE", file).split(), exits=2).stderr
    assert said.startswith(f"playhead: {file} is {'over the limit' if file == 'huge' else 'not text'}")


def test_a_backup_that_unpacks_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(backup, "max_tape_bytes", lambda: 2**20)
    with zipfile.ZipFile(tmp_path / "backup.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("playhead-backup.json", '{"format": 1, "runs": 1}')
        archive.writestr("runs/1-a.jsonl", " " * 2**21)
    with backup.BackupReader(tmp_path / "backup.zip") as opened, pytest.raises(PlayheadError, match="limit of 1 MB"):
        opened.read_run("runs/1-a.jsonl")
