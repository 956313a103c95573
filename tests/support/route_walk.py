"""Builds a request for every route of the dashboard's app, about the things that one project owns.

A new route needs nothing here if it is a GET whose parameters are known. For any other, `list_probes` raises.
"""

import functools
import inspect
import re
import tempfile
from pathlib import Path
from typing import NamedTuple
from unittest.mock import MagicMock
from urllib.parse import quote, urlencode

from fastapi.dependencies.utils import get_flat_params
from fastapi.routing import iter_route_contexts

from playhead.config.home import Home
from playhead.dashboard.app import build_app
from playhead.operations import messages
from playhead.operations.catalog import PERMISSIONS
from support.builders import recording_of
from support.http import JSON, as_bytes
from support.projects import project_story

FORM = {"content-type": "application/x-www-form-urlencoded"}

# These never see a caller, and so cannot read the store for one.
WITHOUT_A_CALLER = {"/static", "/login", "/logout", "/healthz", "/_store/{action}"}


class Owned(NamedTuple):
    """The ids of what a project owns."""

    project: str
    run: str
    step: str
    session: str
    version: str
    policy: str
    replay: str
    job: str
    comparison: str
    unfinished: str
    experiment: str
    key: str
    alert: str


class Probe(NamedTuple):
    """A request to a route."""

    route: str
    method: str
    url: str
    names_an_id: bool
    body: bytes | None = None
    headers: dict | None = None


class _Body(NamedTuple):
    value: dict
    headers: dict = JSON
    names_an_id: bool = False


@functools.cache
def list_routes():
    """Return each route of the real app as its method, its path, and the names of its required query parameters."""
    services = MagicMock()
    with tempfile.TemporaryDirectory() as folder:
        services.recorder.home = Home(Path(folder))
        app = build_app(services, "secret").app
    found = []
    for route in iter_route_contexts(app.routes):
        if route.path in WITHOUT_A_CALLER or route.path.startswith(messages.PATH):  # see `list_command_probes`
            continue
        path = route.path.replace(":path", "")
        required = [field.name for field in get_flat_params(route.dependant) if field.field_info.is_required()]
        in_query = [name for name in required if f"{{{name}}}" not in path]
        found += [(method, path, in_query) for method in route.methods]
    return found


def list_probes(owned, query=()):
    """Return requests that cover every route. `query` is added to each."""
    probes = []
    for method, path, required in list_routes():
        route = f"{method} {path}"
        try:
            values = {name: _query_values(owned)[name] for name in required}
            url = re.sub(
                r"(\w[\w-]*)/\{(id|name)\}|\{(\w+)\}", lambda match, path=path: _fill(match, path, owned), path
            )
            bodies = [None] if method == "GET" else _bodies(owned)[route.replace("/_pages/", "/api/")]
        except KeyError as error:
            raise AssertionError(f"{route} cannot be exercised. Add {error} to {__file__}.") from None
        url += "?" + urlencode({**dict(query), **values})
        names_an_id = bool(values) or "{id}" in path or "{name}" in path
        for body in bodies:
            if body is None:
                probes.append(Probe(route, method, url, names_an_id))
            else:
                data = urlencode(body.value).encode() if body.headers is FORM else as_bytes(body.value)
                probes.append(Probe(route, method, url, names_an_id or body.names_an_id, data, body.headers))
    return probes


def list_command_probes(owned):
    """Return a request for each function that a command on another machine can have the server call."""
    probes = []
    for function, permission in PERMISSIONS.items():
        _, *parameters = inspect.signature(function).parameters.values()
        values = _arguments(owned, function.__name__)
        required = [parameter.name for parameter in parameters if parameter.default is parameter.empty]
        if missing := set(required) - set(values):
            raise AssertionError(f"{function.__name__} cannot be exercised. Add {missing} to {__file__}.")
        body = b"".join(messages.write_message({name: values[name] for name in required}))
        url = f"{messages.PATH}/{permission.name.lower()}/{function.__name__}"
        probes.append(Probe(f"POST {url}", "POST", url, bool(required), body))
    return probes


def _arguments(owned, function):
    names = {"get_policy": owned.policy, "get_version": owned.version, "revoke_key": owned.key}
    recording = recording_of(*project_story(owned.project, "parcel").exchanges)
    recording.run = owned.run
    no_filters = {"tags": [], "user": "", "session": "", "until": "", "older_than": ""}
    return {
        **dict.fromkeys(("run", "run_id", "label"), owned.run),
        **{name: [owned.run] for name in ("runs", "run_ids")},
        **dict.fromkeys(("verify", "resume", "with_replays"), True),
        "name": names.get(function, owned.run),
        "project": owned.project,
        "wanted": {"project": owned.project},
        "selection": {"names": [owned.run], "project": owned.project, **no_filters},
        "page": {"runs": [], "next": None},
        "query": "SELECT * FROM messages",
        "recording": recording,
        "recordings": [recording],
        "events": [],
        "keys": [],
        "new": {"name": "another", "project": owned.project},
        "score": {"ok": True},
        "removal": {"name": "default"},
        "evaluator": "default",
        "note": "done",
        "since": "2026-01-01T00:00:00Z",
        "limit": 10,
    }


def _fill(match, path, owned):
    """Fill in one parameter of a path. What an id means depends on the word before it."""
    collection, _, other = match.groups()
    if other:
        return {"kind": "proof", "side": "request", "key": "0123456789abcdef"}[other]
    is_about_progress = path.endswith(("/resume", "/discard"))
    ids = {
        "runs": owned.run,
        "steps": owned.step,
        "replays": owned.replay,
        "jobs": owned.job,
        "versions": owned.version,
        "policies": owned.policy,
        "comparisons": owned.unfinished if is_about_progress else owned.comparison,
        "experiments": owned.experiment,
        "keys": owned.key,
        "alerts": owned.alert,
    }
    return f"{collection}/{quote(ids[collection], safe='')}"


def _query_values(owned):
    return {"run": owned.run, "b": owned.replay, "id": owned.session, "start": 0, "count": 10}


def _bodies(owned):
    """Return valid bodies for each route that is not a GET. A route under /_pages shares those of its twin."""
    model = _Body({"model": "openai/other"})

    def form(**fields):
        return _Body(fields, FORM, names_an_id=True)

    def tool(name, **arguments):
        request = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": name, "arguments": arguments}}
        return _Body(request, JSON | {"accept": "application/json, text/event-stream"}, "run" in arguments)

    return {
        "DELETE /api/runs/{id}": [None],
        "POST /api/runs/{id}/scores": [_Body({"ok": True})],
        "POST /api/runs/{id}/scores/remove": [_Body({"name": "default"})],
        "POST /api/runs/{id}/stop": [None],
        "POST /api/runs/{id}/resolve": [_Body({"note": "done"})],
        "POST /api/runs/{id}/why/judge": [model],
        "POST /api/runs/{id}/why/proof": [None],
        "POST /api/runs/{id}/why/fix": [model],
        "POST /api/runs/{id}/why/{kind}": [None],
        "POST /api/steps/{id}/replay": [model],
        "POST /api/steps/{id}/estimate": [model],
        "POST /api/jobs/{id}/cancel": [None],
        "POST /jobs/{id}": [None],
        "POST /api/comparisons": [_Body({"model": "openai/other", "budget": 1e-6})],
        "POST /api/comparisons/{id}/resume": [None],
        "POST /comparisons/{id}/discard": [None],
        "POST /runs/{id}": [form(action=action, note="done") for action in ("stop", "resolve", "pass", "remove")],
        "POST /delete": [form(run=owned.run)],
        "POST /review": [form(run=owned.run, action="pass")],
        "POST /api/alerts/{name}/test": [None],
        "POST /alerts": [form(name=owned.alert)],
        "POST /project": [form(project=owned.project)],
        "POST /api/keys": [_Body({"name": owned.key, "project": "elsewhere"})],
        "POST /keys": [_Body({"name": owned.key, "project": "elsewhere"}, FORM)],
        "POST /api/keys/{name}/revoke": [None],
        "POST /keys/revoke": [form(name=owned.key), form(name=owned.key, project=owned.project)],
        "POST /mcp": [
            tool("search_runs"),
            tool("list_failures"),
            *(tool(name, run=owned.run) for name in ("why", "get_run", "get_tape")),
            tool("get_step", run=owned.run, step=owned.step),
        ],
    }
