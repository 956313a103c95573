"""Runs a replay's command under bubblewrap, which gives it a private view of the file system.

| Place | What the command gets |
|---|---|
| its project | a throwaway layer at the same path: an overlay, or a copy where there can be no overlay |
| temporary folders, and hidden entries of the home folder | the real ones, since agents keep their state there |
| every other file | read-only |

Only the file system is private. The command shares the network and the processes, so it reaches the proxy, the network
guards hold as usual, and `playhead mcp` finds its replay. This guards against accidents, and not against an attacker.
"""

import contextlib
import os
import shutil
import stat
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from playhead.replay.report import SandboxReport
from playhead.replay.sandbox.changes import find_changes, path_as_text
from playhead.schemas.errors import PlayheadError

_MAX_COPIED_GB = 2
_TRIAL_TIMEOUT_SECONDS = 60
_STATE_VARIABLES = ("TMPDIR", "XDG_RUNTIME_DIR", "CLAUDE_CONFIG_DIR", "CODEX_HOME")
_SYSTEM_FOLDERS = ("/proc", "/tmp", "/var/tmp")


def find_project(folder: Path) -> Path:
    """Return the top of the git repository that holds a folder, or else the folder itself."""
    for candidate in (folder, *folder.parents):
        if (candidate / ".git").exists():
            return candidate
    return folder


class Sandbox:
    """Protects the project in the current folder. The constructor raises PlayheadError if that cannot be done."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self._environment = environment
        self._folder = Path.cwd()
        self.project = find_project(self._folder)
        program = shutil.which("bwrap", path=environment.get("PATH"))
        if not program:
            raise _refusal(
                "the sandbox needs bubblewrap, which runs only on Linux, and there is no bwrap on PATH. "
                "Install it, as with `apt install bubblewrap`, or replay in a container"
            )
        self._program = str(Path(program).absolute())
        temporary_folder = Path(tempfile.gettempdir()).resolve()
        if temporary_folder.is_relative_to(self.project):
            raise _refusal(
                f"the sandbox cannot protect {self.project}, because the temporary folder is inside it. "
                "Start in your project's own folder, or set TMPDIR to a folder outside it"
            )

    def describe_limits(self) -> str:
        """Say what the sandbox protects, and what it does not."""
        return (
            f"the sandbox discards changes to {path_as_text(self.project)}, and makes other files read-only. It does "
            "not protect temporary folders, hidden and new files in your home folder, or what a tool does through a "
            "service, such as Docker, a database or any host that it can reach"
        )

    @contextlib.contextmanager
    def open_layer(self) -> Iterator["SandboxLayer"]:
        """Create the layer for one replay, and remove it afterwards. Raises PlayheadError if there can be none."""
        with tempfile.TemporaryDirectory(prefix="playhead-", ignore_cleanup_errors=True) as name:
            scratch = Path(name).resolve()
            # The trial has an overlay of its own, because the kernel may release one only some time after its use.
            obstacle = self._find_obstacle(self._create_overlay(scratch / "trial"))
            obstacle = obstacle or _find_what_overlay_breaks(self.project)
            if obstacle:
                yield self._create_copy(scratch / "copy", obstacle)
            else:
                yield self._create_overlay(scratch / "overlay")

    def _create_overlay(self, folder: Path) -> "SandboxLayer":
        changes = folder / "changes"
        work = folder / "work"
        changes.mkdir(parents=True)
        work.mkdir()
        shutil.copymode(self.project, changes)
        mount = ["--overlay-src", str(self.project), "--overlay", str(changes), str(work), str(self.project)]
        return SandboxLayer(self._command_prefix(mount), self.project, changes, is_copy=False)

    def _create_copy(self, copy: Path, why_no_overlay: str) -> "SandboxLayer":
        mount = ["--bind", str(copy), str(self.project)]
        layer = SandboxLayer(self._command_prefix(mount), self.project, copy, is_copy=True)
        (copy / self._folder.relative_to(self.project)).mkdir(parents=True)
        if obstacle := self._find_obstacle(layer):
            raise _refusal(
                f"bubblewrap cannot make a sandbox here: {obstacle}. "
                "Let this user or container create namespaces, or replay in a throwaway container without the sandbox"
            )

        advice = f"An overlay needs no copy, but takes bubblewrap 0.11 or newer, and failed here: {why_no_overlay}"
        if _is_larger_than(self.project, _MAX_COPIED_GB * 10**9):
            raise _refusal(
                f"the sandbox would have to copy {self.project}, which is over {_MAX_COPIED_GB} GB. {advice}"
            )
        try:
            shutil.copytree(self.project, copy, symlinks=True, copy_function=_copy_regular_file, dirs_exist_ok=True)
        except shutil.Error as error:
            _, _, reason = error.args[0][0]  # it lists each file that could not be copied
            raise _refusal(f"the sandbox could not copy {self.project}: {reason}. {advice}") from None
        return layer

    def _find_obstacle(self, layer: "SandboxLayer") -> str | None:
        """Try a layer with a harmless command, and return why it does not work."""
        command = layer.wrap([self._program, "--version"])
        try:
            trial = subprocess.run(
                command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_TRIAL_TIMEOUT_SECONDS, check=False
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            return str(error)
        if trial.returncode == 0:
            return None
        return trial.stderr.decode("utf-8", "replace").strip().rstrip(".") or f"it exited with {trial.returncode}"

    def _command_prefix(self, project_mount: Sequence[str]) -> list[str]:
        """Return the words that go before the command. A later mount covers the earlier ones."""
        words = [self._program, "--ro-bind", "/", "/", "--dev-bind", "/dev", "/dev"]
        outermost_first = sorted(self._choose_mounts().items())
        for path, option in outermost_first:
            words += [option, str(path), str(path)]
        return [*words, *project_mount, "--chdir", str(self._folder), "--"]

    def _choose_mounts(self) -> dict[Path, str]:
        """Return bubblewrap's option for each place that stays writable, or that is read-only inside such a place."""
        mounts = {}
        home = Path(self._environment.get("HOME") or "/").resolve()
        if home.is_dir() and home != Path("/"):
            # The home itself is writable, since an agent creates and replaces hidden files in it.
            mounts[home] = "--bind"
            for entry in home.iterdir():
                if not entry.name.startswith(".") and not entry.is_symlink():
                    mounts[entry] = "--ro-bind-try"

        named = [self._environment.get(variable) for variable in _STATE_VARIABLES]
        for folder in filter(None, [*_SYSTEM_FOLDERS, tempfile.gettempdir(), *named]):
            mounts[Path(folder).resolve()] = "--bind-try"
        return mounts


class SandboxLayer:
    """The folder that takes one replay's changes in the place of the project."""

    def __init__(self, command_prefix: Sequence[str], project: Path, folder: Path, *, is_copy: bool) -> None:
        self._command_prefix = command_prefix
        self._project = project
        self._folder = folder
        self._is_copy = is_copy

    def wrap(self, command: Sequence[str]) -> list[str]:
        """Return the command that runs `command` on this layer."""
        return [*self._command_prefix, *command]

    def report(self) -> SandboxReport:
        """Say what the command would have changed in the project."""
        return SandboxReport(path_as_text(self._project), find_changes(self._project, self._folder, self._is_copy))


def _refusal(reason: str) -> PlayheadError:
    return PlayheadError(f"the replay was not started: {reason}.")


def _find_what_overlay_breaks(project: Path) -> str | None:
    """Describe a part of a project that would not work under an overlay as it does without one."""
    import psutil

    for partition in psutil.disk_partitions(all=True):
        if project in Path(partition.mountpoint).parents:  # an overlay would show an empty folder there
            return f"another file system is mounted at {partition.mountpoint}"

    # Unless root mounts it, an overlay can change only files that have the user's own id and primary group.
    if os.geteuid() == 0:
        return None
    own_ids = (os.geteuid(), os.getegid())
    for path, status in _walk(project):
        is_link = stat.S_ISLNK(status.st_mode)
        if (status.st_uid, status.st_gid) != own_ids and not is_link and os.access(path, os.W_OK):
            return f"{path} belongs to another user or group"
    return None


def _walk(folder: Path) -> Iterator[tuple[Path, os.stat_result]]:
    """Yield everything below a folder that can be read, without following links."""
    for parent, folders, files in os.walk(folder):
        for name in [*folders, *files]:
            path = Path(parent, name)
            try:
                status = path.lstat()
            except OSError:
                continue
            yield path, status


def _is_larger_than(folder: Path, max_bytes: int) -> bool:
    total = 0
    for _, status in _walk(folder):
        total += status.st_size
        if total > max_bytes:
            return True
    return False


def _copy_regular_file(source: str, destination: str) -> None:
    """Copy a file with its mode and times. Sockets, pipes and devices have no content to copy."""
    if Path(source).is_file():
        shutil.copy2(source, destination)
