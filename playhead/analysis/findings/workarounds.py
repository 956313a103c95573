"""Tells when an agent has got past a tool's error by means of another tool.

Traffic does not show what an agent meant, so this goes by names and arguments. A call in a later turn that works makes
up for a failed one in three cases:

- The two tools do the same job, as `find_user_by_email` and `find_user_by_name` do, or `book` and `book_fallback`.
- They do the same kind of job with the same arguments, as `web_search` and `bing_search` do with one query.
- A tool declined to act on something, and another then acts on it, as when an order cannot be exchanged and is
  returned instead. Either the user has spoken in between, or the second call has the same several arguments. An outage,
  a crash or a missing permission is never made up for in this way, since the first action is still wanted.
"""

import itertools
import re
from datetime import datetime
from typing import Any, NamedTuple

from playhead.analysis.digests import short_hash
from playhead.analysis.findings.log import FindingLog, Key, KeyKind
from playhead.analysis.linking.tool_traffic import normalize_name
from playhead.analysis.reading.tool_errors import was_declined
from playhead.schemas.runs import Finding

_FIND = "find"
_FIND_SYNONYMS = frozenset({"get", "lookup", "look", "search", "query", "retrieve"})
# Looking at a thing, or telling someone about it, does nothing to it.
_PASSIVE_WORDS = frozenset(
    {_FIND, "read", "list", "fetch", "check", "view", "show", "describe", "track", "detail", "status", "info"}
    | {"log", "note", "notify", "send", "email"}
)
_MEANS = frozenset({"by", "via", "from", "using", "with"})  # what follows one of these says how, and not what
_VARIANT = re.compile(r"v\d+|up|backup|fallback|alt|alternate|alternative|secondary|legacy|cached|mirror")
_ID_ARGUMENT = re.compile(r"(?i:(?:^|_)(?:id|number|ref|reference))$|[a-z]I[dD]$")
_MAX_NAME_CHARS = 128


class CallPurpose(NamedTuple):
    """What a tool call is for, as far as its name and arguments show."""

    job: tuple[str, ...] = ()  # the words of its name that say what it does
    arguments: str = ""  # a digest, or empty if it has none
    has_several_arguments: bool = False
    subject: str = ""  # a digest of its first argument that is an id, or empty if it has none

    @property
    def is_action(self) -> bool:
        return bool(self.job) and _PASSIVE_WORDS.isdisjoint(self.job)


def find_purpose(name: str, arguments: Any, canonical_arguments: str) -> CallPurpose:
    job = _find_job(name)
    if not isinstance(arguments, dict) or not arguments:
        return CallPurpose(job)
    ids = [value for key, value in arguments.items() if isinstance(value, str | int) and _ID_ARGUMENT.search(key)]
    subject = short_hash(str(ids[0])) if ids else ""
    return CallPurpose(job, short_hash(canonical_arguments), len(arguments) > 1, subject)


def _find_job(name: str) -> tuple[str, ...]:
    words = filter(None, normalize_name(name[:_MAX_NAME_CHARS]).split("_"))
    job = []
    for position, word in enumerate(itertools.takewhile(lambda word: word not in _MEANS, words)):
        if word in _FIND_SYNONYMS:
            job.append(_FIND)
        elif position == 0 or not _VARIANT.fullmatch(word):
            job.append(word if word in _PASSIVE_WORDS else word.removesuffix("s"))
    return tuple(job)


class Workarounds:
    """Recovers a tool's errors when another tool makes up for them."""

    def __init__(self, log: FindingLog) -> None:
        self._log = log
        self._user_spoke_at: datetime | None = None

    def on_user_turn(self, time: datetime) -> None:
        self._user_spoke_at = time

    def failure_keys(self, tool: str, purpose: CallPurpose, error: str) -> list[Key]:
        """Return the keys for a `tool_error`, by which `on_success` may recover it."""
        keys = [(KeyKind.FAILED_TOOL, tool), *_same_job_keys(purpose)]
        if was_declined(error):
            keys += [*_same_request_keys(purpose), *_same_subject_keys(purpose)]
        return keys

    def on_success(self, step: str, purpose: CallPurpose, requested_at: datetime) -> list[Finding]:
        """Take a call that worked, and return the findings that it makes up for."""
        recovered = []
        for key in (*_same_job_keys(purpose), *_same_request_keys(purpose)):
            recovered += self._log.recover(key, step, requested_at)
        if self._user_spoke_at:
            for key in _same_subject_keys(purpose):
                recovered += self._log.recover(key, step, min(requested_at, self._user_spoke_at))
        # Once none of a tool's failures is open, what followed from them is over too, such as a `repeated_error`.
        for tool in dict.fromkeys([finding.tool for finding in recovered]):
            if not self._log.first_open((KeyKind.FAILED_TOOL, tool)):
                recovered += self._log.recover((KeyKind.TOOL, tool), step, requested_at)
        return recovered


def _same_job_keys(purpose: CallPurpose) -> list[Key]:
    job = purpose.job
    if not job:
        return []
    keys: list[Key] = [(KeyKind.JOB, job)]
    if purpose.arguments:
        verb = _FIND if _FIND in job else job[0]
        keys.append((KeyKind.SIMILAR_CALL, verb, job[-1], purpose.arguments))
    return keys


def _same_request_keys(purpose: CallPurpose) -> list[Key]:
    if purpose.is_action and purpose.has_several_arguments:
        return [(KeyKind.DECLINED_REQUEST, purpose.arguments)]
    return []


def _same_subject_keys(purpose: CallPurpose) -> list[Key]:
    """An id alone may be the user's, which every tool takes. So the names must share a word too, such as "order"."""
    if not purpose.is_action or not purpose.subject:
        return []
    return [(KeyKind.DECLINED_SUBJECT, purpose.subject, word) for word in purpose.job[1:]]
