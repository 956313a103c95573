"""Tells when a tool that has side effects is called twice with the same arguments."""

from playhead.analysis.judging.call import TrackedCall
from playhead.analysis.judging.ledger import FindingLog
from playhead.analysis.reading.tool_errors import may_have_acted
from playhead.analysis.signatures import signature
from playhead.schemas.runs import Finding


class SideEffects:
    def __init__(self, ledger: FindingLog) -> None:
        self._ledger = ledger
        self._latest: dict[str, TrackedCall] = {}  # by its digest

    def add(self, call: TrackedCall) -> None:
        call.acts = True
        earlier, self._latest[call.digest] = self._latest.get(call.digest), call
        if not earlier or not (earlier.returned or earlier.on_wire or earlier.asked_at == call.asked_at):
            return  # a reply that the agent threw away ran nothing
        is_harmless = bool(earlier.error) and not may_have_acted(earlier.error or "")
        after = "; the first call had failed" if is_harmless else ", and may have acted twice"
        finding = Finding(
            kind="repeated_side_effect",
            class_="strategy",
            step=call.step,
            tool=call.name,
            recovered=is_harmless,
            guess=bool(earlier.error),
            message=f"{call.shown} has side effects, but was called again with the same arguments{after}",
            evidence=f"the first call ended with: {earlier.error}" if earlier.error else call.shown,
            signature=signature("repeated_side_effect", call.name, ""),
        )
        self._ledger.enter(finding, call.asked_at)
