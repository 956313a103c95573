"""`playhead route`.

`playhead policies`.
"""

import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from playhead.cli.options import AsJsonOption, Many, SettingsFlags, SinceOption, TagsOption
from playhead.render.terminal import out, out_json, say
from playhead.schemas.errors import NotFoundError, PlayheadError


def policies(
    name: Annotated[str, typer.Argument(metavar="VERSION", help="Print this one's text.")] = "",
    as_json: AsJsonOption = False,
) -> None:
    """List the routing policies that calls were made under."""
    from playhead.cli.stored import open_store
    from playhead.render.terminal import local_time, table
    from playhead.store.read import get_policy, list_policies

    with open_store() as database:
        found = [get_policy(database, name)] if name else list_policies(database)
    if as_json:
        out_json(found[0] if name else {"policies": found})
    elif name and found[0].text is None:
        raise NotFoundError(f"the policy {found[0].id} came with a tape. Its text is in the store that recorded it.")
    elif name:
        out(f"# policy {found[0].id}\n{found[0].text}".rstrip())
    elif found:
        rows = [(one.id, local_time(one.first_seen), local_time(one.last_seen), f"{one.calls:,}") for one in found]
        out(table([("POLICY", "FIRST SEEN", "LAST SEEN", "CALLS"), *rows]))
    else:
        say("No recorded call was made under [[routes]].")


if TYPE_CHECKING:
    from playhead.formats.recording import Recording
    from playhead.policy.preview import Destination, PreviewedCall, RoutePreview
    from playhead.schemas.settings import Config

_MOST_GROUPS, _MOST_RUNS, _MOST_STEPS = 50, 5, 12


def route(
    names: Annotated[Many, typer.Argument(metavar="SOURCE", help="Tapes or runs.")] = None,
    tag: TagsOption = None,
    since: SinceOption = "",
    as_json: AsJsonOption = False,
    *,
    settings: SettingsFlags,
) -> None:
    """Try a routing policy on recorded calls. Nothing is sent."""
    from playhead.config.home import Home
    from playhead.policy.preview import rehearse

    if not (names or tag or since):
        raise PlayheadError(
            "name runs or tapes, or give --since or --tag, as in: playhead route last --config new.toml"
        )
    config = settings.load(Home.find(os.environ))
    found = rehearse(_with_every_upstream(config), _recordings(names or [], tag or [], since))
    if as_json:
        out_json(found)
    else:
        out("\n".join(_lines(found)))


def _with_every_upstream(config: "Config") -> "Config":
    """`serve` may have had one from a flag."""
    from msgspec.structs import replace

    from playhead.config.validate import unknown_upstreams
    from playhead.schemas.settings import Upstream

    for problem in unknown_upstreams(config):
        say(f"playhead: warning: {problem}")
    return replace(
        config, upstreams={model.upstream: Upstream("") for model in config.models.values()} | config.upstreams
    )


def _recordings(names: list[str], tags: list[str], since: str) -> Iterator["Recording"]:
    from playhead.cli.options import is_a_tape
    from playhead.cli.stored import open_store
    from playhead.formats.tape import read_tape
    from playhead.store.read import get_recording
    from playhead.store.runs import MOST_RUNS, RunFilter, list_runs, resolve_run

    tapes = [name for name in names if is_a_tape(name)]
    yield from (read_tape(Path(tape)) for tape in dict.fromkeys(tapes))
    if not (tags or since or len(tapes) < len(names)):
        return
    with open_store() as database:
        runs = [resolve_run(database, name, replays=False) for name in names if name not in tapes]
        if tags or since:
            page = list_runs(database, RunFilter(tags=tags, since=since, limit=MOST_RUNS))
            runs += [run.id for run in page.runs]
            if page.next:
                say(f"playhead: warning: only the newest {MOST_RUNS:,} of the runs that match are used")
        yield from (get_recording(database, run, verify=False) for run in dict.fromkeys(runs))


def _lines(found: "RoutePreview") -> Iterator[str]:
    from playhead.analysis.formatting import counted

    policy = f"the policy {found.policy}" if found.policy else "no routes"
    yield f"With {policy}, {found.changed:,} of {counted(found.total, 'model call')} would go elsewhere."
    groups: dict[tuple[str, str, str], list[PreviewedCall]] = {}
    for call in found.calls:
        if call.changed:
            groups.setdefault((_place(call.before), _place(call.after), call.reason), []).append(call)
    for (before, after, reason), calls in sorted(groups.items(), key=lambda group: -len(group[1]))[:_MOST_GROUPS]:
        yield f"\n{counted(len(calls), 'call')}: {before} → {after}"
        yield f"  why    {reason}"
        yield from (f"  out    {one.target}: {one.reason}" for one in calls[0].candidates if not one.eligible)
        yield from _costs(calls)
        yield from _steps(calls)
    if len(groups) > _MOST_GROUPS:
        yield f"\n{len(groups) - _MOST_GROUPS:,} smaller groups are left out. --json has every call."
    yield from (f"\n{note}" for note in found.notes)


def _place(place: "Destination") -> str:
    if not place.upstream:
        return "refused"
    where = f"{place.model or 'its model'} on {place.upstream}"
    where += f", at most {place.output_limit:,} tokens out" if place.output_limit else ""
    return f"{place.target} ({where})" if place.target else where


def _steps(calls: "list[PreviewedCall]") -> Iterator[str]:
    from playhead.analysis.formatting import counted

    runs = [(run, [str(call.n) for call in own]) for run, own in itertools.groupby(calls, lambda call: call.run)]
    for run, steps in runs[:_MOST_RUNS]:
        more = f" and {len(steps) - _MOST_STEPS:,} more" * (len(steps) > _MOST_STEPS)
        yield f"  run    {run}: step{'s' * (len(steps) > 1)} {', '.join(steps[:_MOST_STEPS])}{more}"
    if len(runs) > _MOST_RUNS:
        yield f"  and    {counted(len(runs) - _MOST_RUNS, 'more run')}"


def _costs(calls: "list[PreviewedCall]") -> Iterator[str]:
    from playhead.analysis.formatting import dollars

    pairs = [(old, new) for one in calls if None not in (old := one.before.cost_usd, new := one.after.cost_usd)]
    if pairs:
        before, after = (dollars(sum(cost or 0 for cost in side)) for side in zip(*pairs, strict=True))
        some = f" (of the {len(pairs):,} with both prices)" * (len(pairs) < len(calls))
        yield f"  cost   {before} → about {after} for the same tokens{some}"
