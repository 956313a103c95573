"""Judges an offline replay by the requests that the command made."""

from collections.abc import Sequence

from playhead.proxy.private import SessionResult
from playhead.replay.judging.agreement import RunComparator
from playhead.replay.matching.misses import Miss, headline
from playhead.replay.matching.take import RecordedCall
from playhead.replay.playing.player import Player
from playhead.replay.report import PlayedStep, ReplayReport
from playhead.schemas.exchange import HOOK, REDACTED, Exchange
from playhead.schemas.process import Exited
from playhead.schemas.recording import Recording
from playhead.wire.apis import api_of
from playhead.wire.mcp import RpcKind


def judge(
    recording: Recording,
    player: Player,
    yardstick: RunComparator,
    outcome: SessionResult,
    run: str | None,
    is_in_touch: bool,
) -> ReplayReport:
    """`is_in_touch` is whether a model call came. What is past the recorded end, as a test's teardown, is not owed."""
    takes, played, misses = player.takes, player.played, player.misses
    exited = Exited.among(recording.events)
    end = max((event.time for event in recording.events if Exited.of(event)), default=None)
    takes = [take for take in takes if not end or take.exchange.started_at <= end]
    recorded_code = exited.code if exited else None
    is_bare = not any(take.is_work for take in takes)  # all that the command did was to look at a server
    takes = [
        one for one in takes if one.is_work or (is_bare and one.step and one.rpc and one.rpc.role is RpcKind.SETUP)
    ]
    spared = {take: None for take in takes if not take.used and take.is_spared}
    owed, takes = set(takes), [take for take in takes if take not in spared]
    played = [take for take in played if take in owed]
    unused = [take.n for take in takes if not take.used]
    is_around = (has_model_calls(takes) or len(unused) == len(takes)) and not is_in_touch
    problem = upset(misses, outcome) or _problem(len(takes), unused, outcome, recorded_code, is_around)
    ending = "" if recorded_code is None else f", and the command exited with {outcome.exit_code} as recorded"
    if recorded_code is None and outcome.exit_code:
        ending = f"; the command exited with {outcome.exit_code}, and the recording has no exit code to compare"
    text, recorded_text = (yardstick.final_answer(one.step for one in side if one.step) for side in (played, takes))
    return ReplayReport(
        verdict="different" if problem else "same",
        reason=problem or f"{len(takes)} of {len(takes)} recorded calls were asked for again{ending}",
        run=run,
        replay_of=recording.run,
        exit_code=outcome.exit_code,
        recorded_exit_code=recorded_code,
        text=text,
        recorded_text=recorded_text,
        answer_changed=text != recorded_text,
        recorded=len(takes),
        unused=len(unused),
        unused_steps=unused,
        spared_steps=[take.n for take in spared],
        redacted_steps=sorted(take.n for take in played if _is_redacted(take.exchange)),
        uncompared_steps=sorted(take.n for take in played if take.doubt and take.exchange.request.method == HOOK),
        misses=misses,
        steps=[PlayedStep.of(take.step) for take in played if take.step],
    )


def _is_redacted(exchange: Exchange) -> bool:
    """A model call's ?key= is beyond doubt a credential. Another service's may have been what was asked for."""
    return exchange.redacted or (REDACTED in exchange.request.path and not api_of(exchange.request))


def upset(misses: list[Miss], outcome: SessionResult) -> str | None:
    """What Playhead itself had to refuse, if anything."""
    if misses:
        return headline(misses[0]) + (f" ({len(misses)} misses in all)" if len(misses) > 1 else "")
    if outcome.complaints:
        return outcome.complaints[0]
    if outcome.refused:
        return f"the proxy refused {outcome.refused} of the command's calls, which the tape cannot have"
    return None


def has_model_calls(takes: Sequence[RecordedCall]) -> bool:
    return any(take.step and take.step.api and not take.is_spared for take in takes)


def _problem(
    total: int, unused: list[int], outcome: SessionResult, recorded_code: int | None, is_around: bool
) -> str | None:
    if is_around:
        failed = f"exited with {outcome.exit_code} before its first call, or " if outcome.exit_code else ""
        return (
            f"the replay saw no {'model ' * (len(unused) < total)}call of the {total} recorded: "
            f"the command {failed}may have gone around the proxy, with a hard-coded base_url"
        )
    if unused:
        steps = ", ".join(map(str, unused[:10])) + ", …" * (len(unused) > 10)
        return f"{len(unused)} of {total} recorded calls were never asked for (step {steps})"
    if recorded_code is not None and outcome.exit_code != recorded_code:
        return f"the command exited with {outcome.exit_code}, but with {recorded_code} in the recording"
    return None
