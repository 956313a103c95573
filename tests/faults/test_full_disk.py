"""`delete`, `stop` and `keys revoke` on a full disk. Most need a small file system, which only root can mount."""

import base64
import contextlib
import random
import shutil
import subprocess

import pytest

from playhead.config.home import Home
from playhead.journal import folder as disk
from playhead.journal.folder import DiskReserve
from support.builders import exchange, recording_of, save_tape
from support.http import wait_for
from support.provider import completion, question, says

pytestmark = pytest.mark.slow


@pytest.fixture
def small_disk(workspace):
    settings = (workspace.home / "playhead.toml").read_text()
    mount = ["mount", "-t", "tmpfs", "-o", "size=40m,mode=700", "tmpfs", workspace.home]
    if not shutil.which("mount") or subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("this user cannot mount a tmpfs")
    (workspace.home / "playhead.toml").write_text(settings)
    yield workspace
    subprocess.run(["umount", "--lazy", workspace.home], check=True)


def fill(home):
    with contextlib.suppress(OSError), (home / "filler").open("ab", buffering=0) as file:
        while True:
            file.write(bytes(4096))


def post(serve, run, text="Hello"):
    return serve.post(f"/r/{run}/up/chat/completions", question(text))


def test_the_reserve_is_freed_for_a_block_and_taken_back(small_disk):
    reserve = DiskReserve(Home(small_disk.home))
    reserve.maintain()
    fill(small_disk.home)
    with reserve.released():
        assert shutil.disk_usage(small_disk.home).free == 8 * 2**20
    assert shutil.disk_usage(small_disk.home).free == 0


def test_a_disk_with_plenty_of_room_has_no_reserve(tmp_path, monkeypatch):
    monkeypatch.setattr(disk, "_LOW_DISK_BYTES", 1)
    (tmp_path / "reserve").write_bytes(b"left from a time of need")
    DiskReserve(Home(tmp_path)).maintain()
    assert not (tmp_path / "reserve").exists()


@pytest.mark.parametrize("is_serving", [True, False])
def test_stop_and_delete_work_on_a_disk_that_another_program_has_filled(small_disk, upstream, is_serving):
    serve = small_disk.serve("--upstream", f"up={upstream(says('Hi')).url}")
    for run in ("keep", "drop"):
        post(serve, run)
    serve.settle()
    fill(small_disk.home)
    small_disk.cli("stop", "drop")
    assert post(serve, "drop").status == 400
    if not is_serving:
        serve.stop()
    fill(small_disk.home)
    small_disk.cli("delete", "drop", "--yes")
    assert small_disk.show("keep")["status"] == "clean"
    assert small_disk.sql("SELECT count() FROM steps_view WHERE run = 'drop' AND status = 200") == [(0,)]


@pytest.mark.parametrize("is_serving", [True, False])
def test_a_key_is_revoked_and_logged_on_a_full_disk(small_disk, is_serving):
    serve = small_disk.serve()
    key = {"authorization": f"Bearer {small_disk.cli('keys', 'create', 'leaked', '--role', 'view').stdout.strip()}"}
    serve.settle()
    assert serve.get("/api/runs", key).status == 200
    if not is_serving:
        serve.stop()
    fill(small_disk.home)
    small_disk.cli("keys", "revoke", "leaked")
    if is_serving:
        assert serve.get("/api/runs", key).status == 401
    (small_disk.home / "filler").unlink()
    assert "revoke_key" in small_disk.cli("audit").stdout


def test_a_run_that_has_filled_the_disk_can_be_stopped_and_deleted(small_disk, upstream):
    serve = small_disk.serve("--upstream", f"up={upstream(says('Hi')).url}")
    noise = random.Random(0)
    post(serve, "keep")
    post(serve, "runaway")
    serve.settle()
    while not serve.get("/healthz").json["dropped"]:
        for _ in range(10):
            assert post(serve, "runaway", base64.b64encode(noise.randbytes(150_000)).decode()).status == 200
    small_disk.cli("stop", "runaway")
    assert post(serve, "runaway").status == 400
    small_disk.cli("delete", "runaway", "--yes")
    assert shutil.disk_usage(small_disk.home).free > 16 * 2**20
    assert wait_for(lambda: serve.get(f"/api/steps/{post(serve, 'keep').step}").status == 200)


@pytest.mark.parametrize("left", [b"", b"format version: 1\ncreate time: 2026-12-24 12:00:00\ncomm"])
def test_a_store_with_an_unwritten_deletion_is_repaired(workspace, left):
    save_tape(recording := recording_of(exchange(question(), completion("Hi"))), workspace.folder / "trip.jsonl")
    workspace.cli("import", "trip.jsonl")
    (workspace.home / "store/engine/data/default/steps/mutation_9.txt").write_bytes(left)
    assert "repaired the store" in workspace.cli("runs").stderr
    assert workspace.show(recording.run)["status"] == "clean"
