"""Measures how often `playhead why --prove` finds a planted fault, how often it is wrong, and the calls that it spends.

Each run goes through the real `Prover` with its default options: HTTP calls to a scripted model, a mock for the tool,
and `grep` as the check. Replays run in parallel, so the figures vary a little from one time to the next.
"""

import itertools
import json
import random
import statistics
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import msgspec

from benchmarks.environment import Environment
from benchmarks.figures import Figure, at_least, at_most
from benchmarks.noisy_model import GOOD_ANSWER, TURNS, Script, build_completion, build_message
from playhead.evals.why.proof import ProofOptions, Prover
from playhead.formats.recording import Recording
from playhead.replay.mocks import load_mocks
from playhead.replay.options import ReplayContext, ReplayOptions
from playhead.schemas.exchange import Exchange, Labels, Request, Response, new_id, now

Suspects = Literal["right", "wrong", "no"]

_RECOVERIES = (0.0, 0.3, 0.5, 0.7, 0.9)  # with 0, no step decides
_SUSPECTS: tuple[Suspects, ...] = ("right", "wrong", "no")
_SLIPS = (0.0, 0.01)
_LUCKS = (0.0, 0.05)
_TOOLS = [{"type": "function", "function": {"name": "work", "parameters": {"type": "object"}}}]


class Attempt(NamedTuple):
    """One proof of one planted fault. If it is neither found nor wrong, it ended without an answer."""

    script: Script
    suspects: Suspects
    is_found: bool
    is_wrong: bool
    calls: int


def measure(environment: Environment) -> Iterator[Figure]:
    model = environment.start_module("noisy_model")
    variables = environment.variables | {"PLAYHEAD_HOME": str(environment.make_home("home"))}
    context = ReplayContext(variables, upstreams={"openai": f"http://127.0.0.1:{model.port}"})

    dice = random.Random(24)
    attempts = []
    cases = itertools.product(_RECOVERIES, _SUSPECTS, _SLIPS, _LUCKS)
    for seed, (recovery, suspects, slip, luck) in enumerate(cases):
        script = Script(seed, dice.randrange(TURNS), recovery, slip, luck)
        attempts.append(_prove(script, suspects, dice, context))
    yield from _summarize(attempts)


def _prove(script: Script, suspects: Suspects, dice: random.Random, context: ReplayContext) -> Attempt:
    recording = _record_failure(script)
    turn_ids = [exchange.id for exchange, _ in recording.calls()]
    fault_id = turn_ids[script.fault]
    suspect_ids = []
    if suspects == "right":
        suspect_ids = [fault_id]
    elif suspects == "wrong":
        suspect_ids = dice.sample([turn_id for turn_id in turn_ids if turn_id != fault_id], 2)

    replay_options = ReplayOptions(mocks=load_mocks(None, ["work=ok"]))
    options = ProofOptions(check=["grep", "-q", GOOD_ANSWER])
    proof = Prover(recording, replay_options, options, context, suspect_ids).run()

    if script.recovery:
        # The first evidence counts the replays from the deciding model call.
        is_found = proof.outcome == "step" and proof.explanation.evidence[0].step == fault_id
    else:
        is_found = proof.outcome == "no_step"
    is_wrong = not is_found and proof.outcome != "unfinished"
    return Attempt(script, suspects, is_found, is_wrong, proof.calls)


def _record_failure(script: Script) -> Recording:
    """Build the run in which the model went wrong at the fault, and so gave a bad answer."""
    recording = Recording(f"run-{script.seed}")
    messages: list[object] = [{"role": "user", "content": msgspec.json.encode(script).decode()}]
    for turn in range(TURNS):
        message = build_message(turn, is_right=turn not in (script.fault, TURNS - 1))
        body = json.dumps({"model": "gpt-4o-mini", "messages": messages, "tools": _TOOLS}).encode()
        request = Request("POST", "/chat/completions", (), body)
        exchange = Exchange(new_id(), now(), "openai", "", request, labels=Labels(recording.run))
        response = Response(200, (), build_completion(message))
        recording.add(msgspec.structs.replace(exchange, response=response, latency_ms=0.001))
        messages += [message, {"role": "tool", "tool_call_id": f"call_{turn}", "content": "ok"}]
    return recording


def _summarize(attempts: Sequence[Attempt]) -> Iterator[Figure]:
    planted = [attempt for attempt in attempts if attempt.script.recovery]
    found = sum(attempt.is_found for attempt in planted)
    wrong = sum(attempt.is_wrong for attempt in attempts)
    work = f"`--prove` finds the fault in a run of {TURNS} model calls"
    yield at_least(work, 100 * found / len(planted), 90, "%", 0, f"{found} of {len(planted)}")
    yield at_most("it gives a wrong answer", 100 * wrong / len(attempts), 5, "%", 0, f"{wrong} of {len(attempts)}")

    for recovery in _RECOVERIES:
        work = f"the model recovers {recovery:.0%} of the time" if recovery else "no step decides"
        yield _describe(work, [attempt for attempt in attempts if attempt.script.recovery == recovery])
    for suspects in _SUSPECTS:
        yield _describe(f"with {suspects} suspects", [attempt for attempt in planted if attempt.suspects == suspects])
    yield _describe("all runs", attempts)


def _describe(work: str, attempts: Sequence[Attempt]) -> Figure:
    found = sum(attempt.is_found for attempt in attempts)
    wrong = sum(attempt.is_wrong for attempt in attempts)
    calls = [attempt.calls for attempt in attempts]
    answers = f"{found} right, {wrong} wrong, {len(attempts) - found - wrong} open"
    return Figure(work, f"{answers}; median {statistics.median(calls):,.0f} calls, at most {max(calls):,}")
