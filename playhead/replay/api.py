"""`playhead.read_tape`, and the tape that it returns."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from playhead.replay.apart import WorkerRequest, replay_apart
from playhead.replay.judging.agreement import RunComparator
from playhead.replay.mocks.file import mocks_from
from playhead.replay.plan import ReplayOptions, allowed_hosts
from playhead.replay.recordings import first_message, paid_run
from playhead.replay.views import Replay, RunView, fields_of, view_of
from playhead.schemas import tape_reader
from playhead.schemas.config import Config, Rules
from playhead.schemas.config_file import parse_upstream_flags
from playhead.schemas.errors import PlayheadError
from playhead.schemas.policy import each
from playhead.schemas.tape_writer import check_tape_path

_File = str | os.PathLike[str]


@dataclass(frozen=True, kw_only=True)
class Tape(RunView):
    """A recorded run. `task` is its first user message, and `text` its last answer."""

    path: Path
    id: str
    task: str

    def replay(
        self,
        command: Sequence[_File] = (),
        *,
        model: str | None = None,
        live_from: int | Literal["miss"] | None = None,
        mode: Literal["loop", "steps"] = "loop",
        only: Sequence[str] = (),
        system: str | None = None,
        replace: Mapping[str, str] | None = None,
        parameters: Mapping[str, Any] | None = None,
        mocks: _File | Mapping[str, Any] | None = None,
        ignore: Sequence[str] = (),
        allow_tools: Sequence[str] = (),
        live_tools: Sequence[str] = (),
        allow_network: bool | Sequence[str] = False,
        allow_unverified: bool = False,
        via: Sequence[str] = (),
        save: _File | None = None,
        config: _File | None = None,
        upstreams: Mapping[str, str] | None = None,
        cwd: _File = ".",
        env: Mapping[str, str] | None = None,
        timeout: float = 3600,
    ) -> Replay:
        """Does what `playhead replay` does, in a process of its own. Raises PlayheadError where that would exit with 2.

        `mocks` is a mocks file, or results by tool, of which an exception stands for an error. `env` is added to this
        process's environment.
        """
        if isinstance(command, str | os.PathLike):
            raise PlayheadError('the command is a list of words, such as ["python", "agent.py"].')
        if save:
            check_tape_path(Path(save))
        plan = ReplayOptions(
            command=tuple(str(word) for word in command),
            model=model,
            live_from=live_from,
            mode=mode,
            only=each(only),
            system=system,
            replacements=tuple((replace or {}).items()),
            parameters=dict(parameters or {}),
            mocks=mocks_from(mocks),
            ignore=each(ignore),
            allow_tools=each(allow_tools),
            live_tools=each(live_tools),
            allow_network=allowed_hosts(allow_network),
            allow_unverified=allow_unverified,
            via=each(via),
        )
        plan.check()
        moved = parse_upstream_flags([f"{name}={url}" for name, url in (upstreams or {}).items()])
        job = WorkerRequest(
            tape=str(self.path), plan=plan, config_file=_absolute(config), upstreams=moved, save=_absolute(save)
        )
        environment = {**os.environ, **{name: str(value) for name, value in (env or {}).items()}}
        return view_of(replay_apart(job, Path(cwd), environment, timeout))


def read_tape(path: _File) -> Tape:
    """Raises PlayheadError for a file that is no tape, or a damaged one."""
    recording = tape_reader.read_tape(Path(path))
    run = paid_run(recording, Config())
    text, task = RunComparator(run.steps, (), Rules()).final_answer(run.steps), first_message(recording)
    return Tape(**fields_of(run, text), path=Path(path).absolute(), id=run.id, task=task)


def _absolute(path: _File | None) -> str | None:
    return None if path is None else str(Path(path).absolute())
