"""Which variables are to lead a replayed command to the services on its tape."""

import re
from collections.abc import Iterable, Mapping, Sequence
from urllib.parse import urlsplit

from playhead.journal.scrub import Scrubber
from playhead.proxy.guard import is_loopback
from playhead.proxy.variables import SDKS, ending_of, upstream_in
from playhead.replay.matching.take import RecordedCall
from playhead.replay.programs import is_a_variable
from playhead.schemas.config import BUILT_IN_UPSTREAMS, is_http_url, upstream_name_problem
from playhead.schemas.errors import PlayheadError
from playhead.schemas.exchange import HOOK, STDIO


def services_of(takes: Iterable[RecordedCall]) -> dict[str, str]:
    """By name, the URLs of the upstreams that are no model's."""
    calls = (take.exchange for take in takes if not (take.step and take.step.api))
    reached = (call for call in calls if call.request.method not in (HOOK, STDIO))
    return {call.upstream: call.url for call in reached if call.upstream not in BUILT_IN_UPSTREAMS}


def recorded_paths(variables: Mapping[str, str]) -> dict[str, str]:
    """A tape can point variables at the proxy and at nothing else."""
    return {
        variable: path
        for variable, path in variables.items()
        if is_a_variable(variable) and not upstream_name_problem(upstream_in(path)) and path.isprintable()
    }


def found_paths(services: Mapping[str, str], environment: Mapping[str, str]) -> dict[str, str]:
    """For a run that came through `serve`: the variables that hold a service's URL there, or its real one."""
    paths = {}
    ordinary = {"PLAYHEAD_URL", *(variable for sdk in SDKS.values() for variable in sdk.urls)}
    for variable, url in environment.items():
        if variable in ordinary or not is_http_url(url):
            continue
        parts = urlsplit(url)
        on_proxy = re.sub(r"^/r/[^/]+", "", parts.path)[1:] + "?" * bool(parts.query) + parts.query
        real = (name for name, known in services.items() if _place(known) == _place(Scrubber().url(url)))
        if name := next(real, None):
            paths[variable] = name + ending_of(url)
        elif is_loopback(parts.netloc) and upstream_in(on_proxy) in services:
            paths[variable] = on_proxy
    return paths


def flagged_paths(flags: Sequence[str], services: Mapping[str, str], known: Mapping[str, str]) -> dict[str, str]:
    paths = {}
    for variable, _, path in (flag.partition("=") for flag in flags):
        path = path or known.get(variable) or (next(iter(services)) if len(services) == 1 else "")
        if not is_a_variable(variable) or upstream_in(path) not in services:
            names = (
                f"The tape has {', '.join(services)}." if services else "The tape has no such service: leave it out."
            )
            raise PlayheadError(f"--via takes VAR=NAME, a variable and the service that it leads to. {names}")
        paths[variable] = path
    return paths


def _place(url: str) -> str:
    return url.partition("?")[0].rstrip("/")
