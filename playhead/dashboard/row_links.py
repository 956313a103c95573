"""Builds the links from a page's figures to the runs and calls that they counted."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Self
from urllib.parse import urlencode

from playhead.store.filters import Scope, is_age, parse_time


def build_url(path: str, /, **parameters: object) -> str:
    """Return a URL with those query parameters that are not empty."""
    given = {name: value for name, value in parameters.items() if value}
    query = urlencode(given, doseq=True, errors="replace")
    return f"{path}?{query}" if query else path


def format_time(time: datetime) -> str:
    """Format a time for a filter, without rounding it."""
    return time.isoformat().replace("+00:00", "Z")


def fixed_period(scope: Scope) -> tuple[datetime, datetime] | None:
    """Return a scope's period if both of its ends are fixed times, as they are in a link from a figure."""
    if all(time and not is_age(time) for time in (scope.since, scope.until)):
        return parse_time(scope.since), parse_time(scope.until)
    return None


@dataclass(frozen=True)
class RowLinks:
    """The filters that select a figure's rows. A template narrows them for each figure, and then asks for a URL:

    links.narrowed(model="gpt-4o").calls(outcome="error")
    """

    parameters: Mapping[str, str | Sequence[str]]

    @classmethod
    def of_real_traffic(cls, scope: Scope) -> Self:
        """Return the links for a page whose figures cover the real traffic in this scope."""
        period = {"since": scope.since, "until": scope.until}
        owners = {"project": scope.project, "user": scope.user, "session": scope.session}
        return cls({"tag": scope.tags, **owners, **period, "real": "true"})

    def narrowed(self, tag: str = "", **filters: str | Sequence[str]) -> "RowLinks":
        """Add or replace some filters. A tag is added to the others."""
        tags = list(self.parameters["tag"])
        if tag and tag not in tags:
            tags.append(tag)
        return RowLinks({**self.parameters, "tag": tags, **filters})

    def during(self, start: datetime, end: datetime) -> "RowLinks":
        """Narrow the period to one slot of a chart. The first and last slots may reach beyond the period."""
        if since := self.parameters["since"]:
            start = max(start, parse_time(str(since)))
        if until := self.parameters["until"]:
            end = min(end, parse_time(str(until)))
        return self.narrowed(since=format_time(start), until=format_time(end))

    def runs(self, **filters: str) -> str:
        return self.page("/", **filters)

    def calls(self, **filters: str) -> str:
        return self.page("/calls", **filters)

    def page(self, path: str, **filters: str) -> str:
        return build_url(path, **self.narrowed(**filters).parameters)
