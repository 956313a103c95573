"""Reads the notices in which Claude Code reports that a command in the background has ended."""

import re
from collections.abc import Iterator, Sequence

from playhead.analysis.boilerplate import split_boilerplate
from playhead.schemas.messages import Message, TextPart, ToolResultPart
from playhead.schemas.readings import CommandFact

_NOTICE = re.compile(
    r"<task-notification>\n<task-id>(?P<job>\w+)</task-id>\n(?:<[\w-]+>[^<]*+</[\w-]+>\n){0,4}?"
    r"<status>(?P<status>completed|failed)</status>\n<summary>(?P<summary>[^<]*+)"
)
_EXIT_CODE = re.compile(r"exit code \d+\Z")


def find_ended_jobs(messages: Sequence[Message]) -> dict[str, CommandFact]:
    """Return how each job ended, by its id."""
    jobs = {}
    for text in _list_client_texts(messages):
        for notice in _NOTICE.finditer(text):
            error = None
            if notice["status"] == "failed":
                exit_code = _EXIT_CODE.search(notice["summary"])
                error = f"{exit_code[0] if exit_code else 'an error'}, in the background"
            jobs[notice["job"]] = CommandFact(error=error)
    return jobs


def _list_client_texts(messages: Sequence[Message]) -> Iterator[str]:
    """Yield the texts that the client wrote itself. A user's words or a command's output may only quote a notice."""
    for message in messages:
        for part in message.parts:
            if not isinstance(part, TextPart | ToolResultPart):
                continue
            if message.role == "system":
                yield part.text
            else:
                yield from (section.text for section in split_boilerplate(part.text) if section.block)
