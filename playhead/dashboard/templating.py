"""Renders the dashboard's pages with Jinja. All values are escaped, except for the HTML that `markup.py` builds."""

import functools
import itertools
import shlex
from collections.abc import Iterable
from datetime import timedelta
from typing import get_args
from urllib.parse import quote

import jinja2
from fastapi import Request, Response
from msgspec.structs import replace

from playhead.analysis import formatting, step_formatting
from playhead.analysis.findings.scores import format_group_title
from playhead.analysis.findings.summary import is_halt, is_stop
from playhead.analysis.version_measures import ENDED_STATUSES, FAILED_STATUSES
from playhead.analysis.why.answers import is_only_a_score
from playhead.analysis.word_diff import mark_changed_words, word_diff
from playhead.dashboard import charts, markup
from playhead.dashboard.permissions import find_caller, find_identity
from playhead.dashboard.row_links import build_url, fixed_period
from playhead.dashboard.services import Services, get_services
from playhead.evals.experiments.advice import format_percentage, format_signed_percentage
from playhead.journal.folder import Drops
from playhead.recorder.interventions import why_it_cannot_stop
from playhead.render.experiment_text import (
    column_headings,
    format_task_change,
    metric_cells,
    module_rows,
    summary_facts,
    table_legend,
    verdict_label,
    version_facts,
)
from playhead.render.version_text import (
    MEASURE_LABELS,
    VERSION_VERDICT_LABELS,
    format_measure_change,
    format_measure_count,
    format_measure_interval,
    format_measure_value,
    format_version_conclusion,
    format_version_reasons,
)
from playhead.schemas.callers import Permission
from playhead.schemas.errors import PlayheadError
from playhead.schemas.exchange import now
from playhead.schemas.jsontext import replace_surrogates
from playhead.schemas.projects import without_project
from playhead.schemas.runs import WHY_TAG, Finding, Status
from playhead.schemas.why import Evidence, Explanation
from playhead.store.call_filters import OUTCOMES

_WARN_OF_DROPS_FOR = timedelta(days=1)
_MAX_QUIET_LAG_SECONDS = 15


def render_page(
    request: Request, template: str, json_url: str | None = None, status: int = 200, **values: object
) -> Response:
    """Render a page, with any warnings about the server. `json_url` is where the API has the same data."""
    services = get_services(request)
    caller = find_caller(request)
    environment = _jinja if caller and caller.may(Permission.MANAGE) else _jinja_for_viewers
    html = environment.get_template(template).render(
        values,
        who=caller,
        identity=find_identity(request),
        sign_on=services.recorder.config.sign_on,
        json_url=json_url,
        query=request.query_params,
        links=getattr(request.state, "links", None),  # see `FigureScope`
        projects=getattr(request.state, "projects", []),  # see `ProjectQuery`
        url_with=functools.partial(_current_url_with, request),
        base_urls=services.proxy.base_urls_for(request),
        has_token=bool(services.access.token),
        is_demo=services.is_demo,
        store_problem=services.recorder.problem,
        store_lag=_format_lag(services),
        drops=_recent_drops(services),
    )
    # A browser would silently drop a NUL character.
    return Response(replace_surrogates(html).replace("\0", "␀"), status, media_type="text/html")


def render_login(status: int, destination: str, problem: str | None = None) -> Response:
    """Render the login page, which reveals nothing about the server. `destination` is where a login leads."""
    html = _jinja.get_template("login.html").render(destination=destination, problem=problem, refusal=None)
    return Response(replace_surrogates(html), status, {"www-authenticate": "Bearer"}, "text/html")


def render_refusal(status: int, message: str) -> Response:
    """Render an error for someone who may not read runs. It too reveals nothing about the server."""
    html = _jinja.get_template("login.html").render(refusal=message)
    return Response(replace_surrogates(html), status, media_type="text/html")


def _format_lag(services: Services) -> str | None:
    """Return how far the store is behind the journal, if that deserves a warning."""
    try:
        seconds = services.recorder.lag()
    except PlayheadError:  # the recorder has the same error, and the page shows that
        return None
    if seconds > _MAX_QUIET_LAG_SECONDS:
        return formatting.format_duration(round(seconds) * 1000)
    return None


def _recent_drops(services: Services) -> Drops | None:
    drops = services.drops()
    if drops.last and now() - drops.last < _WARN_OF_DROPS_FOR:
        return drops
    return None


def quote_segment(text: str) -> str:
    """Percent-encode an id, including its slashes, as one segment of a path."""
    return quote(text, safe="", errors="replace")


def _current_url_with(request: Request, path: str | None = None, **changes: object) -> str:
    """Return the request's URL with some parameters changed, and optionally another path. The cursor is reset."""
    query = request.query_params
    parameters = {name: list(filter(None, query.getlist(name))) for name in query}
    return build_url(path or quote(request.url.path), **(parameters | {"cursor": ""} | changes))


def _capitalize_sentence(text: str, about: Finding | None = None) -> str:
    """Capitalize a message, unless it starts with a name such as book_hotel or gpt-4o.

    A tool's name can be a plain word. Pass the finding that the message is `about`, so that its tool keeps its case.
    """
    first_word = text.partition(" ")[0].rstrip(":,.")
    if about and first_word == about.tool:
        return text
    if first_word.isalpha():
        return text[0].upper() + text[1:]
    return text


def _group_adjacent(items: Iterable[object], attribute: str, value: object) -> list[tuple[bool, list[object]]]:
    """Group adjacent items by whether their `attribute` equals `value`. Return each group with that boolean."""
    groups = itertools.groupby(items, lambda item: getattr(item, attribute) == value)
    return [(has_value, list(group)) for has_value, group in groups]


def _evidence_to_show(explanation: Explanation) -> list[Evidence]:
    """Return the evidence that adds to the summary. Each set of runs is linked only once."""
    shown = []
    linked: set[tuple[str, ...]] = set()
    for evidence in explanation.evidence:
        if evidence.basis == "error" and evidence.text == explanation.summary:
            continue  # the error's path and its step show the rest
        runs = () if evidence.runs in linked else evidence.runs
        linked.add(evidence.runs)
        if evidence.text != explanation.summary or evidence.quote or runs:
            shown.append(replace(evidence, runs=runs))
    return shown


_jinja = jinja2.Environment(
    loader=jinja2.PackageLoader("playhead.dashboard"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_jinja.filters |= {
    "group_adjacent": _group_adjacent,
    "number": "{:,}".format,
    "segment": quote_segment,
    "sentence": _capitalize_sentence,
    "shell": shlex.join,
    "zip": lambda first, second: list(zip(first, second, strict=True)),
}
# Functions from outside the dashboard are listed one by one, so that renaming one cannot silently break a page.
_jinja.globals |= {
    "charts": charts,
    "evidence_to_show": _evidence_to_show,
    "fixed_period": fixed_period,
    "markup": markup,
    "STATUSES": get_args(Status),
    "OUTCOMES": OUTCOMES,
    "WHY_TAG": WHY_TAG,
    "url": build_url,
    "UNKNOWN": formatting.UNKNOWN,
    "format_attempt": step_formatting.format_attempt,
    "format_cost": formatting.format_cost,
    "format_count": formatting.format_count,
    "format_duration": formatting.format_duration,
    "format_finding": formatting.format_finding,
    "format_group_title": format_group_title,
    "format_ineffective_pass": formatting.format_ineffective_pass,
    "format_percent": formatting.format_percent,
    "format_run_duration": formatting.format_run_duration,
    "is_halt": is_halt,
    "is_stop": is_stop,
    "step_label": step_formatting.step_label,
    "format_request_line": step_formatting.format_request_line,
    "format_run_tokens": formatting.format_run_tokens,
    "has_routing_details": step_formatting.has_routing_details,
    "has_unusual_finish": step_formatting.has_unusual_finish,
    "is_only_a_score": is_only_a_score,
    "mark_changed_words": mark_changed_words,
    "row_facts": step_formatting.row_facts,
    "run_facts": formatting.run_facts,
    "shorten": formatting.shorten,
    "step_facts": step_formatting.step_facts,
    "step_links": step_formatting.step_links,
    "step_name": step_formatting.step_name,
    "was_retried_or_delayed": step_formatting.was_retried_or_delayed,
    "why_it_cannot_stop": why_it_cannot_stop,
    "without_project": without_project,
    "word_diff": word_diff,
    "ENDED_STATUSES": ENDED_STATUSES,
    "FAILED_STATUSES": FAILED_STATUSES,
    "MEASURE_LABELS": MEASURE_LABELS,
    "VERSION_VERDICT_LABELS": VERSION_VERDICT_LABELS,
    "format_measure_change": format_measure_change,
    "format_measure_count": format_measure_count,
    "format_measure_interval": format_measure_interval,
    "format_measure_value": format_measure_value,
    "format_version_conclusion": format_version_conclusion,
    "format_version_reasons": format_version_reasons,
    "module_rows": module_rows,
    "summary_facts": summary_facts,
    "version_facts": version_facts,
    "format_task_change": format_task_change,
    "format_percentage": format_percentage,
    "format_signed_percentage": format_signed_percentage,
    "metric_cells": metric_cells,
    "column_headings": column_headings,
    "table_legend": table_legend,
    "verdict_label": verdict_label,
    "may_manage": True,
}

# An imported macro sees an environment's globals, but not a page's variables. So viewers have their own environment.
_jinja_for_viewers = _jinja.overlay()
_jinja_for_viewers.globals = _jinja.globals | {"may_manage": False}
