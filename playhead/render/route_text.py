"""Formats what `playhead route` and `playhead policies` print."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from playhead.analysis.formatting import format_cost, format_count
from playhead.policy.preview import Destination, PreviewedCall, RoutePreview
from playhead.render.terminal import Field, format_fields, format_local_time, format_table
from playhead.schemas.events import PolicyUse

_MAX_GROUPS = 50
_MAX_RUNS_PER_GROUP = 5
_MAX_STEPS_PER_RUN = 12


class _Move(NamedTuple):
    """What the calls of one group share: where they went, where they would go, and why."""

    before: str
    after: str
    reason: str


def format_route_preview(preview: RoutePreview) -> str:
    """Describe the calls that would go elsewhere, in groups, with the largest group first."""
    policy = f"policy {preview.policy}" if preview.policy else "no routes"
    total = format_count(preview.total, "model call")
    paragraphs = [f"With {policy}, {preview.changed:,} of {total} would go elsewhere."]

    groups = _group_by_move(preview.calls)
    moves = sorted(groups, key=lambda move: len(groups[move]), reverse=True)
    paragraphs += [_format_group(move, groups[move]) for move in moves[:_MAX_GROUPS]]
    if len(moves) > _MAX_GROUPS:
        paragraphs.append(f"{len(moves) - _MAX_GROUPS:,} smaller groups are not shown. Add --json to get every call.")
    return "\n\n".join([*paragraphs, *preview.notes])


def _group_by_move(calls: Iterable[PreviewedCall]) -> dict[_Move, list[PreviewedCall]]:
    groups = defaultdict(list)
    for call in calls:
        if call.changed:
            move = _Move(_format_destination(call.before), _format_destination(call.after), call.reason)
            groups[move].append(call)
    return groups


def _format_destination(destination: Destination) -> str:
    if not destination.upstream:
        return "refused"
    text = f"{destination.model or 'the requested model'} on {destination.upstream}"
    if destination.api:
        text += f", translated to {destination.api}"
    if destination.output_limit:
        text += f", at most {destination.output_limit:,} output tokens"
    if destination.target:
        return f"{destination.target} ({text})"
    return text


def _format_group(move: _Move, calls: list[PreviewedCall]) -> str:
    fields = [("reason", move.reason)]
    for candidate in calls[0].candidates:
        if not candidate.eligible:
            fields.append(("ruled out", f"{candidate.target}: {candidate.reason}"))
    changes = dict.fromkeys(change for call in calls for change in call.after.changes)
    fields += [(change.kind, change.what) for change in changes]
    if cost := _format_cost_change(calls):
        fields.append(("cost", cost))
    fields.extend(_run_fields(calls))

    heading = f"{format_count(len(calls), 'call')}: {move.before} → {move.after}"
    return "\n".join([heading, *format_fields(fields)])


def _format_cost_change(calls: list[PreviewedCall]) -> str | None:
    """Compare the cost before and after, over the calls for which both are known."""
    before: list[float] = []
    after: list[float] = []
    for call in calls:
        if call.before.cost_usd is not None and call.after.cost_usd is not None:
            before.append(call.before.cost_usd)
            after.append(call.after.cost_usd)
    if not before:
        return None

    text = f"{format_cost(sum(before))} → about {format_cost(sum(after))} for the same tokens"
    if len(before) < len(calls):
        text += f" (counting only the {format_count(len(before), 'call')} with both prices known)"
    return text


def _run_fields(calls: list[PreviewedCall]) -> Iterator[Field]:
    runs = [list(run_calls) for _, run_calls in itertools.groupby(calls, lambda call: call.run)]
    for run_calls in runs[:_MAX_RUNS_PER_GROUP]:
        yield "run", f"{run_calls[0].run}: {_format_step_numbers(run_calls)}"
    if len(runs) > _MAX_RUNS_PER_GROUP:
        yield "", f"and {format_count(len(runs) - _MAX_RUNS_PER_GROUP, 'more run')}"


def _format_step_numbers(calls: list[PreviewedCall]) -> str:
    if len(calls) == 1:
        return f"step {calls[0].n}"
    text = "steps " + ", ".join(str(call.n) for call in calls[:_MAX_STEPS_PER_RUN])
    if len(calls) > _MAX_STEPS_PER_RUN:
        text += f" and {len(calls) - _MAX_STEPS_PER_RUN:,} more"
    return text


def format_policy_table(policies: Iterable[PolicyUse]) -> str:
    """Return a table of routing policies, with when and how often each was used."""
    rows = [
        [policy.id, format_local_time(policy.first_seen), format_local_time(policy.last_seen), f"{policy.calls:,}"]
        for policy in policies
    ]
    return format_table([["POLICY", "FIRST SEEN", "LAST SEEN", "CALLS"], *rows])
