"""Which folder a sandbox protects, and how it tells what changed."""

import os
import shutil

from playhead.replay.sandbox.bubblewrap import _find_what_overlay_breaks, find_project
from playhead.replay.sandbox.changes import find_changes


def test_the_project_is_the_repository_that_holds_the_folder(tmp_path):
    inner = tmp_path / "repository" / "src"
    inner.mkdir(parents=True)
    (inner.parent / ".git").touch()  # as in a worktree
    assert find_project(inner) == inner.parent


def test_a_writable_file_of_another_group_rules_out_an_overlay(tmp_path, monkeypatch):
    (tmp_path / "shared.txt").touch()
    status = (tmp_path / "shared.txt").stat()
    monkeypatch.setattr(os, "geteuid", lambda: status.st_uid or 1)
    monkeypatch.setattr(os, "getegid", lambda: status.st_gid + 1)
    assert _find_what_overlay_breaks(tmp_path) == f"{tmp_path}/shared.txt belongs to another user or group"


def test_modes_links_swapped_kinds_and_odd_names_are_changes(tmp_path):
    real, copy = tmp_path / "real", tmp_path / "copy"
    for name in ("script", "rewritten", "was file", "was folder/inner", ".git/index"):
        (real / name).parent.mkdir(parents=True, exist_ok=True)
        (real / name).write_text("text")
    (real / "link").symlink_to("script")
    (real / "loop").symlink_to(".")
    shutil.copytree(real, copy, symlinks=True)

    (copy / "script").chmod(0o755)
    (copy / "rewritten").write_text("text")
    (copy / "link").unlink()
    (copy / "link").symlink_to("nowhere")
    (copy / "was file").unlink()
    shutil.move(copy / "was folder", copy / "was file")
    (copy / "was folder").touch()
    (copy / ".git" / "HEAD").touch()
    (copy / ".git" / "index").unlink()
    (copy / os.fsdecode(b"\xff")).touch()
    assert [(file.path, file.change) for file in find_changes(real, copy, is_copy=True)] == [
        (".git/", "modified"),
        ("\\xff", "added"),
        ("link", "modified"),
        ("script", "modified"),
        ("was file", "deleted"),
        ("was file/inner", "added"),
        ("was folder", "added"),
        ("was folder/inner", "deleted"),
    ]
