"""The process in which `serve` applies evaluators. `evaluator_launch.py` starts it.

It works like a command: it reads the store through the dashboard, and writes to the journal.
"""

import asyncio
import logging
import os
import platform
import signal
import sys
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec

from playhead.analysis.digests import hash_strings
from playhead.config.home import Home
from playhead.dashboard.evaluator_launch import EvaluatorStartup
from playhead.evals.online.runner import EvaluationRunner
from playhead.evals.online.service import CONCURRENCY, EvaluatorService, ServeInstance
from playhead.journal.folder import JournalFolder
from playhead.journal.reader import oldest_unstored
from playhead.journal.writer import JournalWriter
from playhead.schemas.errors import PlayheadError
from playhead.store.evaluations import EvaluationQueries
from playhead.store.owner import RemoteDatabase

log = logging.getLogger(__name__)

_NICENESS = 5  # with more, a busy machine would make evaluators time out
_MAX_LAG_SECONDS = 10
_SHARED_CLAIM_SECONDS = 3.0  # a recorder on a shared store writes a batch every second
_RETRY_SECONDS = 30
_THREADS_PER_EVALUATOR = CONCURRENCY + 4


def main() -> None:
    """Apply the evaluators until standard input is closed."""
    logging.basicConfig(format="playhead: %(message)s")
    # A stop signal reaches the whole process group, but the parent decides when this process ends. Unlike ignored
    # signals, these handlers are not inherited by an evaluator's command.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    if sys.platform != "win32":
        os.nice(_NICENESS)

    startup = msgspec.json.decode(sys.stdin.buffer.readline(), type=EvaluatorStartup)
    with JournalWriter(Home(Path(startup.home)), is_vital=True) as journal:
        asyncio.new_event_loop().run_until_complete(_serve_until_input_ends(startup, journal))
    # A normal exit would wait for any thread whose query the stopping dashboard will never answer.
    os._exit(0)


async def _serve_until_input_ends(startup: EvaluatorStartup, journal: JournalWriter) -> None:
    thread_count = _THREADS_PER_EVALUATOR * len(startup.added_at)
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(thread_count))
    serving = asyncio.create_task(_serve(startup, journal))
    input_ended = asyncio.create_task(asyncio.to_thread(sys.stdin.buffer.read))
    await asyncio.wait([serving, input_ended], return_when=asyncio.FIRST_COMPLETED)

    serving.cancel()
    [ending] = await asyncio.gather(serving, return_exceptions=True)
    if isinstance(ending, Exception):
        log.error("the evaluators have crashed. This is a bug in Playhead.", exc_info=ending)


async def _serve(startup: EvaluatorStartup, journal: JournalWriter) -> None:
    instance = await _connect(startup)
    environment: Mapping[str, str] = {} if startup.is_demo else os.environ  # the demo must not use the user's keys

    async def serve_evaluator(name: str) -> None:
        runner = await _create_runner(name, startup, environment, journal)
        await EvaluatorService(runner, instance, startup.added_at[name]).run()

    async with asyncio.TaskGroup() as tasks:
        for name in startup.added_at:
            tasks.create_task(serve_evaluator(name))


async def _connect(startup: EvaluatorStartup) -> ServeInstance:
    home = Home(Path(startup.home))
    started_at = time.time()
    while not (database := await asyncio.to_thread(RemoteDatabase.find, home)):
        await asyncio.sleep(1)

    def is_caught_up() -> bool:
        oldest = oldest_unstored(JournalFolder(home.journal))
        return oldest is None or oldest / 10**6 > max(started_at, time.time() - _MAX_LAG_SECONDS)

    return ServeInstance(
        id=hash_strings(platform.node(), startup.home).hex(),
        store=EvaluationQueries(database),
        is_caught_up=is_caught_up,
        claim_seconds=_SHARED_CLAIM_SECONDS if startup.config.store.url else 0.0,
    )


async def _create_runner(
    name: str, startup: EvaluatorStartup, environment: Mapping[str, str], journal: JournalWriter
) -> EvaluationRunner:
    """Create an evaluator's runner, and keep trying if that fails. Its file or its program may yet appear."""
    last_problem = ""
    while True:
        try:
            return EvaluationRunner(name, startup.config, environment, journal)
        except PlayheadError as error:
            if str(error) != last_problem:
                log.error("evaluator %s cannot start: %s", name, error)
            last_problem = str(error)
        await asyncio.sleep(_RETRY_SECONDS)


if __name__ == "__main__":
    main()
