"""A deed is a call that a tool really made, as opposed to one that a model asked for.

Both are compared, since a model may ask for the same as before and the agent do something else with it.
"""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from playhead.analysis.wording import call_text
from playhead.replay.judging.agreement import RunComparator
from playhead.replay.matching.normal_form import normal_form
from playhead.replay.matching.takes import RecordedCalls
from playhead.schemas.exchange import REDACTED
from playhead.schemas.recording import Recording
from playhead.schemas.runs import Step
from playhead.wire import mcp
from playhead.wire.apis import carries_a_prompt
from playhead.wire.late_results import handle_in_request
from playhead.wire.tools import call_in
from playhead.wire.values import as_text


class ExecutedCall(NamedTuple):
    """A hooked call, an MCP server's, or a request to another service."""

    step: Step
    name: str
    arguments: Any
    form: list[Any]

    def __str__(self) -> str:
        return call_text(self.name, self.arguments)


def deeds_of(recording: Recording, ignores: Sequence[re.Pattern[str]]) -> list[ExecutedCall]:
    """Without those that a tool made while it ran, since the tape may answer for that tool."""
    deeds = []
    for take in RecordedCalls(recording, ignores).all:
        request = take.request
        call, step = call_in(request, take.rpc), take.step
        if not step or step.api or take.inside or not take.is_work or carries_a_prompt(request):
            continue
        if (call and call.resumes) or (take.rpc and take.rpc.method == mcp.ANSWER):
            continue
        if handle_in_request(take.exchange.upstream, request, take.rpc):  # it only asks how an earlier call went
            continue
        form = normal_form(request, ignores)
        arguments = (
            call.arguments if call else {"request": form.endpoint} | ({"body": form.content} if form.content else {})
        )
        name = step.tool.name if step.tool else call.name if call else take.exchange.upstream
        deeds.append(ExecutedCall(step, name, arguments, [form.endpoint, form.content]))
    return deeds


def matched(
    ours: Sequence[ExecutedCall], theirs: Sequence[ExecutedCall], yardstick: RunComparator
) -> list[tuple[ExecutedCall | None, ExecutedCall | None]]:
    """A try again after a failure is no further deed."""
    pairs: list[tuple[ExecutedCall | None, ExecutedCall | None]] = []
    free = list(theirs)
    for deed in ours:
        equal = (place for place, other in enumerate(free) if other.form == deed.form)
        alike = (place for place, other in enumerate(free) if yardstick.is_same(deed.form, other.form))
        place = next(equal, None)
        place = next(alike, None) if place is None and REDACTED in as_text(deed.form) else place
        pairs.append((deed, None if place is None else free.pop(place)))
    pairs += ((None, other) for other in free)
    return [
        (one, other)
        for one, other in pairs
        if (one and other) or not any(deed and deed.step.retry_of for deed in (one, other))
    ]
