"""A take is one recorded call, as a replay uses it: with the key that it is matched by, and whether it was played."""

from dataclasses import dataclass
from datetime import datetime, timedelta

from msgspec.structs import replace

from playhead.schemas.exchange import Exchange, Request
from playhead.schemas.pieces import SplitBody
from playhead.schemas.runs import Step
from playhead.wire import mcp


@dataclass(eq=False)
class RecordedCall:
    step: Step | None  # None for a handshake from before the run
    exchange: Exchange  # without its request's body
    body: SplitBody
    endpoint: str
    key: bytes
    rpc: mcp.Rpc | None
    tool: str | None  # its name on the wire, if this is a hooked call or a tools/call
    inside: "RecordedCall | None" = None  # the tool's call that made this one, and is answered without running
    is_surely_inside: bool = False  # the call said so itself; otherwise `inside` is a guess
    is_unfinished: bool = False  # it was in flight when its run was interrupted
    used: bool = False
    ran: bool = False  # it was asked for, and then done live
    doubt: str | None = None  # what could not be compared when it was asked for
    replayed_thread: str | None = None  # from which it was asked for

    @property
    def n(self) -> int:
        return self.step.n if self.step else 0

    @property
    def request(self) -> Request:
        """With its body, which is joined anew each time so that a long tape stays small."""
        return replace(self.exchange.request, body=self.body.join())

    @property
    def is_work(self) -> bool:
        """It is played once, and missed if it is not. How often a client shakes hands is that client's business."""
        return not self.rpc or self.rpc.role is mcp.RpcKind.WORK

    @property
    def is_spared(self) -> bool:
        """Whether the tool that made this call was answered from the tape."""
        outer = self.inside
        while outer and (outer.ran or not outer.used):
            outer = outer.inside
        return outer is not None

    @property
    def is_surely_spared(self) -> bool:
        take = self
        while take.inside and take.is_surely_inside:
            take = take.inside
            if take.used and not take.ran:
                return True
        return False

    @property
    def names(self) -> set[str]:
        """Those of its tool, on the wire and as the model has it."""
        step_name = self.step.tool.name if self.step and self.step.tool else None
        return {name for name in (self.tool, step_name) if name}

    @property
    def has_succeeded(self) -> bool:
        return bool(self.step and not self.step.error and not self.exchange.in_flight)

    @property
    def ended_at(self) -> datetime:
        return self.exchange.started_at + timedelta(milliseconds=self.exchange.latency_ms or 0)
