"""Renders pages. Everything is escaped but what `drawing.markup` has made."""

import contextlib
import functools
import itertools
import shlex
from collections.abc import Iterable
from datetime import timedelta
from urllib.parse import quote, urlencode

import jinja2
from fastapi import Request, Response

from playhead.analysis import formatting as wording
from playhead.dashboard import charts, markup
from playhead.dashboard import charts as intervals
from playhead.dashboard import charts as waterfall
from playhead.dashboard.services import Services
from playhead.evals.experiments import advice
from playhead.recorder.interventions import why_it_cannot_stop
from playhead.render import experiment_text as tables
from playhead.schemas.errors import PlayheadError
from playhead.schemas.exchange import now
from playhead.schemas.jsontext import replace_surrogates

_DROPS_SHOWN = timedelta(days=1)
_LAG_SHOWN_SECONDS = 15


def _link(path: str, /, **query: object) -> str:
    given = urlencode({name: value for name, value in query.items() if value}, doseq=True, errors="replace")
    return f"{path}?{given}" if given else path


def segment(text: str) -> str:
    return quote(text, safe="", errors="replace")


def _amended(request: Request, path: str | None = None, **changes: object) -> str:
    """The page's own address, from its first row, with some of its query changed."""
    query = {name: list(filter(None, request.query_params.getlist(name))) for name in request.query_params}
    return _link(path or quote(request.url.path), **(query | {"cursor": ""} | changes))


def _sentence(text: str) -> str:
    """A name such as book_hotel or gpt-4o keeps its case."""
    return text[:1].upper() + text[1:] if text.partition(" ")[0].rstrip(":,.").isalpha() else text


def _stretches_of(items: Iterable[object], name: str, value: object) -> list[tuple[bool, list[object]]]:
    """Neighbours together, by whether their attribute has that value."""
    return [(has, list(run)) for has, run in itertools.groupby(items, lambda item: getattr(item, name) == value)]


class Templates:
    def __init__(self, services: Services) -> None:
        self._services = services
        self._jinja = jinja2.Environment(
            loader=jinja2.PackageLoader("playhead.dashboard"),
            autoescape=True,
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
            auto_reload=False,
        )
        self._jinja.globals |= {"wording": wording, "markup": markup, "charts": charts, "waterfall": waterfall}
        self._jinja.globals |= {"intervals": intervals, "tables": tables, "signed": advice.signed}
        self._jinja.globals |= {"link": _link, "why_it_cannot_stop": why_it_cannot_stop}
        self._jinja.globals |= {"has_token": bool(services.access.token), "is_demo": services.is_demo}
        self._jinja.filters |= {"segment": segment, "shell": shlex.join, "number": "{:,}".format}
        self._jinja.filters |= {"sentence": _sentence, "stretches_of": _stretches_of}
        self._jinja.filters["zip"] = lambda one, other: list(zip(one, other, strict=True))

    def _lag(self) -> str | None:
        with contextlib.suppress(PlayheadError):  # the recorder has met that too, and says so
            if (seconds := self._services.recorder.lag()) > _LAG_SHOWN_SECONDS:
                return wording.format_duration(round(seconds) * 1000)
        return None

    def login(self, status: int, destination: str, problem: str | None = None) -> Response:
        """It tells nothing of the server's state."""
        html = self._jinja.get_template("login.html").render(destination=destination, problem=problem)
        return Response(replace_surrogates(html), status, {"www-authenticate": "Bearer"}, "text/html")

    def page(self, request: Request, template: str, twin: str | None, status: int = 200, **values: object) -> Response:
        html = self._jinja.get_template(template).render(
            values,
            twin=twin,
            query=request.query_params,
            amended=functools.partial(_amended, request),
            base_urls=self._services.proxy.base_urls_for(request),
            problem=self._services.recorder.problem,
            lag=self._lag(),
            drops=drops if (drops := self._services.drops()).last and now() - drops.last < _DROPS_SHOWN else None,
        )
        return Response(replace_surrogates(html).replace("\0", "␀"), status, media_type="text/html")
