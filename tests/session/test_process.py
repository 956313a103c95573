"""`run_process`, which starts every program that Playhead runs in the background."""

import contextlib
import os
import threading

import psutil
import pytest

from playhead.schemas.errors import PlayheadError
from playhead.session.process import ProcessStoppedError, run_process
from support.http import wait_for

ENVIRONMENT = {"PATH": os.environ["PATH"]}


def run_shell(script, timeout_seconds=60, **options):
    return run_process(["sh", "-c", script], ENVIRONMENT, timeout_seconds=timeout_seconds, **options)


def is_running(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def test_it_passes_stdin_and_the_folder_and_returns_the_output(tmp_path):
    (tmp_path / "note").write_text("from the folder")
    result = run_shell("cat; cat note >&2; exit 3", stdin=b"from stdin", folder=tmp_path)
    assert (result.exit_code, result.stdout, result.stderr) == (3, b"from stdin", b"from the folder")
    assert not result.timed_out


def test_a_timeout_ends_the_program():
    result = run_shell("sleep 60", timeout_seconds=0.05)
    assert (result.timed_out, result.exit_code) == (True, 143)


def test_what_the_program_leaves_running_is_killed():
    child = int(run_shell("sleep 60 & echo $!").stdout)
    wait_for(lambda: not is_running(child))


def test_a_stop_ends_the_program_and_keeps_the_next_from_starting(tmp_path):
    stop = threading.Event()

    def stop_once_started():
        wait_for((tmp_path / "started").exists)
        stop.set()

    threading.Thread(target=stop_once_started).start()
    with pytest.raises(ProcessStoppedError) as stopped:
        run_shell("touch started; sleep 60", folder=tmp_path, stop=stop)
    assert stopped.value.result.exit_code == 143

    with pytest.raises(ProcessStoppedError) as not_started:
        run_shell("true", stop=stop)
    assert not_started.value.result is None


def test_a_missing_folder_is_named_as_the_cause(tmp_path):
    with pytest.raises(PlayheadError, match="Check the folder"):
        run_shell("true", folder=tmp_path / "missing")
