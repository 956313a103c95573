"""Runs the command with which a user judges an answer, and tells a failed answer from a check that broke."""

import logging
import re
import subprocess
from collections.abc import Mapping, Sequence

from playhead.analysis.reading.tool_errors import last_words
from playhead.schemas.jsontext import encodable

log = logging.getLogger(__name__)

PATIENCE_SECONDS = 300

# Python, Node.js and Ruby exit with 1 when they crash, and also when they cannot even start the program.
_CRASH = re.compile(
    r"Traceback \(most recent call last\)|^(?:Syntax|Indentation|Tab)Error: |: No module named |^Node\.js v\d"
    r"|^\S+\.rb:\d+:in .*Error\)$",
    re.MULTILINE,
)


def verdict_of(code: int, stderr: str) -> bool | None:
    """None if the checker broke, which is no verdict. A failed assertion is one."""
    has_crashed = _CRASH.search(stderr) and "AssertionError" not in stderr
    return code == 0 if code == 0 or (code == 1 and not has_crashed) else None


def judged(command: Sequence[str], answer: str, environment: Mapping[str, str]) -> bool | None:
    try:
        done = subprocess.run(
            command, input=encodable(answer).encode(), env=environment, capture_output=True, timeout=PATIENCE_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        log.warning("the check gave no verdict: %s", error)
        return None
    said = done.stderr.decode("utf-8", "replace")
    if (verdict := verdict_of(done.returncode, said)) is not None:
        return verdict
    log.warning("the check gave no verdict: it exited with %d: %r", done.returncode, (last_words(said) or "")[:200])
    return None
