"""The commands for routing policies: `route` and `policies`."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from msgspec.structs import replace

from playhead.cli.inputs import is_tape_source, open_store
from playhead.cli.options import AsJsonOption, Repeated, RunFilterFlags, SettingsFlags
from playhead.formats.recording import Recording
from playhead.formats.tape import read_tape
from playhead.render.terminal import print_json, print_message, print_result, print_warning
from playhead.schemas.errors import NotFoundError, PlayheadError
from playhead.schemas.runs import JUDGE_TAG

if TYPE_CHECKING:
    from playhead.operations.store import Store
    from playhead.schemas.settings import Config


def route(
    sources: Annotated[Repeated, typer.Argument(metavar="SOURCE", help="The tapes or stored runs to use.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the decision for every call as JSON.")] = False,
    *,
    filters: RunFilterFlags,
    settings: SettingsFlags,
) -> None:
    """Preview where other routes would send recorded calls.

    Put the new routes in a settings file, and name it with --config. Playhead contacts no upstream. Filters such as
    --since add the newest 1,000 stored runs that match to any sources that you name.

    Exits with 0, whether or not any call would go elsewhere.
    """
    from playhead.config.home import Home
    from playhead.policy.preview import preview_routes
    from playhead.render.route_text import format_route_preview

    if not (sources or filters.is_given):
        raise PlayheadError(
            "name runs or tapes, or give a filter such as --since, as in: playhead route last --config new.toml"
        )
    config = _add_missing_upstreams(settings.load(Home.find(os.environ)))
    preview = preview_routes(config, _read_recordings(sources or [], filters))
    if as_json:
        print_json(preview)
    else:
        print_result(format_route_preview(preview))


def _add_missing_upstreams(config: "Config") -> "Config":
    """Add a placeholder for each upstream that only a model names. `serve` may get its URL from a flag."""
    from playhead.config.validate import unknown_upstream_errors
    from playhead.schemas.settings import Upstream

    for problem in unknown_upstream_errors(config):
        print_warning(problem)
    placeholders = {model.upstream: Upstream("") for model in config.models.values()}
    return replace(config, upstreams=placeholders | config.upstreams)


def _read_recordings(sources: list[str], filters: RunFilterFlags) -> Iterator[Recording]:
    """Yield each tape and each selected run once. They are read one at a time, since there may be a thousand."""
    from playhead.store.read import get_recording
    from playhead.store.runs import resolve_run

    run_names = []
    for source in dict.fromkeys(sources):
        if is_tape_source(source):
            yield read_tape(Path(source))
        else:
            run_names.append(source)
    if not (run_names or filters.is_given):
        return

    with open_store() as store:
        run_ids = [store.read(resolve_run, name, replays=False) for name in run_names]
        if filters.is_given:
            run_ids += _find_matching_runs(store, filters)
        for run_id in dict.fromkeys(run_ids):
            yield store.read(get_recording, run_id, verify=False)


def _find_matching_runs(store: "Store", filters: RunFilterFlags) -> list[str]:
    from playhead.store.filters import MAX_RUNS
    from playhead.store.runs import list_runs

    page = store.read(list_runs, filters.run_filter(limit=MAX_RUNS))
    if page.next:
        print_warning(f"more than {MAX_RUNS:,} runs match, so Playhead uses only the newest {MAX_RUNS:,}.")
    return [run.id for run in page.runs if JUDGE_TAG not in run.tags]  # A judge's call is never routed.


def policies(
    version: Annotated[str, typer.Argument(metavar="VERSION", help="Print the text of this policy.")] = "",
    as_json: AsJsonOption = False,
) -> None:
    """List the routing policies that recorded calls used.

    A policy is one version of your routing settings. The newest comes first.
    """
    from playhead.render.route_text import format_policy_table
    from playhead.store.read import list_policies

    if version:
        _show_policy(version, as_json)
        return

    with open_store() as store:
        found = store.read(list_policies)
    if as_json:
        print_json({"policies": found})
    elif found:
        print_result(format_policy_table(found))
    else:
        print_message("No recorded call used a routing policy. You can define one with [[routes]] in playhead.toml.")


def _show_policy(version: str, as_json: bool) -> None:
    from playhead.store.read import get_policy

    with open_store() as store:
        policy = store.read(get_policy, version)
    if as_json:
        print_json(policy)
    elif policy.text is None:
        raise NotFoundError(f"policy {policy.id} was imported with a tape. Only the original store has its text.")
    else:
        print_result(f"# policy {policy.id}\n{policy.text}".rstrip())
