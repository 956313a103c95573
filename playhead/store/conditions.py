"""The filters that lists and figures share, as SQL with bound parameters."""

import re
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from typing import Self

from playhead.schemas.errors import PlayheadError
from playhead.schemas.exchange import now
from playhead.schemas.runs import EXPERIMENT_TAG, TRIAL_TAG
from playhead.store.calls import MODEL
from playhead.store.database import as_hex, microseconds

# RunSummary.as_of, in SQL.
_WAITS = "ifNull(quiet_at > now64(6), 0)"
STATUS_NOW = f"if({_WAITS}, 'running', status)"
_FOR_WANT_OF_A_RESULT = "status = 'incomplete' AND JSONExtractString(summary, 'cause', 'kind') = 'unanswered_call'"
# In a subquery, so that only the summaries of runs that wait are read.
CAUSE_NOW = f"if((id, version) IN (SELECT id, version FROM runs WHERE {_WAITS} AND {_FOR_WANT_OF_A_RESULT}), '', cause)"

_LONGEST_TEXT = 2000
_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}


def check_length(tags: Sequence[str], *texts: str) -> None:
    if sum(map(len, texts)) + sum(len(tag) + 20 for tag in tags) > _LONGEST_TEXT:
        raise PlayheadError(f"the search and tags may have {_LONGEST_TEXT} characters together. Use fewer.")


class Conditions:
    """As text, it is all of them joined by AND."""

    def __init__(self) -> None:
        self.parameters: dict[str, int | str | list[str]] = {}
        self.start: datetime | None = None
        self._terms: list[str] = []

    @classmethod
    def of(cls, tags: Sequence[str], since: str = "") -> Self:
        conditions = cls()
        conditions._tagged(tags)
        if since:
            conditions.start = _moment(since)
            conditions.add("toUnixTimestamp64Micro(ts) >= {since:Int64}", since=microseconds(conditions.start))
        return conditions

    @classmethod
    def of_real_use(cls, tags: Sequence[str], since: str = "") -> Self:
        conditions = cls.of(tags, since)
        conditions.without_trials(tags)
        return conditions

    def without_trials(self, tags: Sequence[str]) -> None:
        """One experiment would swamp a week of real runs. Its tag is how its trials are asked for."""
        if not any(tag.partition("=")[0] in (EXPERIMENT_TAG, TRIAL_TAG) for tag in tags):
            self.add(f"NOT mapContains(tags, '{TRIAL_TAG}')")

    def __str__(self) -> str:
        return " AND ".join(self._terms) or "1"

    def add(self, term: str, **parameters: int | str) -> None:
        self._terms.append(term)
        self.parameters |= parameters

    def _tagged(self, tags: Sequence[str]) -> None:
        for index, tag in enumerate(filter(None, tags)):
            key, equals, value = tag.partition("=")
            self.add(f"mapContains(tags, unhex({{key{index}:String}}))", **{f"key{index}": as_hex(key)})
            if equals:
                term = f"tags[unhex({{key{index}:String}})] = unhex({{value{index}:String}})"
                self.add(term, **{f"value{index}": as_hex(value)})

    def until(self, text: str, plus: str = "") -> None:
        if text:
            self.add(f"toUnixTimestamp64Micro(ts) {plus} < {{until:Int64}}", until=microseconds(_moment(text)))

    def having_steps(self, **wanted: str) -> None:
        """Of runs: those with a step that has this model, module and rule."""
        given = {name: as_hex(value) for name, value in wanted.items() if value}
        columns = {"model": f"toString(model), {MODEL}"}
        terms = [f"has([{columns.get(name, name)}], unhex({{{name}:String}}))" for name in given]
        if terms:
            self.add(f"id IN (SELECT run FROM steps WHERE {' AND '.join(terms)})", **given)


def _moment(text: str) -> datetime:
    try:
        if span := re.fullmatch(r"(\d+)([smhdw])", text):
            return now() - timedelta(**{_UNITS[span[2]]: int(span[1])})
        moment = datetime.fromisoformat(re.sub(r"(?<=:\d\d) |(?<=\.\d{6}) ", "+", text))  # a URL's + reads as a space
        return moment if moment.tzinfo else moment.replace(tzinfo=UTC)
    except (ValueError, OverflowError):
        raise PlayheadError(f"'{text}' is not a time. Write it as 30m, 12h, 7d or 2026-12-24T18:00Z.") from None
