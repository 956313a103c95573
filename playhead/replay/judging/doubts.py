"""The last word on a command's replay: `same` stands only if nothing was blocked, swapped or left unchecked."""

from collections.abc import Sequence

from msgspec.structs import replace

from playhead.analysis.wording import listed
from playhead.replay.judging.order import swaps_in
from playhead.replay.playing.player import Player
from playhead.replay.report import ReplayReport
from playhead.schemas.config import Rules

_MOST_HOSTS = 3
_GUESSED = "it was not asked for, and only its timing says that it came from inside a tool which the tape answered for"
_ACCEPT = "To accept that, add --allow-unverified, or allow_unverified in a suite or a mark"


def with_doubts(report: ReplayReport, player: Player, rules: Rules, accepts_them: bool) -> ReplayReport:
    doubts = {take.n: take.doubt for take in player.played if take.doubt}
    spared = set(report.spared_steps)
    doubts |= {
        take.n: _GUESSED for take in player.takes if take.n in spared and not take.used and not take.is_surely_spared
    }
    swaps = list(swaps_in(player.played, player.takes, rules))
    doubts |= {swap.first.n: f"{swap}, but they ran in different threads" for swap in swaps if not swap.is_certain}
    report = replace(report, unverified_steps=sorted(doubts))
    if report.verdict != "same":
        return report
    if swap := next((swap for swap in swaps if swap.is_certain), None):
        return replace(report, verdict="different", reason=str(swap))
    if not doubts:
        return report
    step = min(doubts)
    reason = f"step {step} could not be verified: {doubts[step]}"
    if accepts_them:
        return replace(report, notes=[*report.notes, reason])
    return replace(report, verdict="inconclusive", reason=f"{reason}. {_ACCEPT}")


def with_blocked_hosts(report: ReplayReport, hosts: Sequence[str]) -> ReplayReport:
    """What follows from a blocked connection, such as a miss, comes second."""
    if not hosts:
        return report
    reason = (
        f"the command tried to reach {listed(hosts[:_MOST_HOSTS])}, which an offline replay blocks. Record the tool or "
        f"the client that does so, or add --allow-network {hosts[0]} (allow_network in a suite or a mark)"
    )
    if report.verdict == "different":
        return replace(report, reason=reason, blocked_hosts=list(hosts), notes=[report.reason, *report.notes])
    return replace(report, verdict="inconclusive", reason=reason, blocked_hosts=list(hosts))
