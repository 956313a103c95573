import itertools
import json
import sys
import threading

import pytest

from playhead.evals.batch import ReplaysCancelledError
from playhead.evals.why import runner
from playhead.evals.why.proof import ProofOptions, Prover
from playhead.evals.why.results import SavedReplays, ScoredReplay
from playhead.formats.tape import read_tape
from playhead.recorder.deletion import erase_from_home
from playhead.schemas.errors import PlayheadError
from support.bench import Bench
from support.http import JSON
from support.provider import call, completion, failing, one_by_one, says
from support.stories import Story

CHECK = ["grep", "-q", "credit"]
MOCK = '[[mock]]\ntool = "pay"\nresult = "paid"'
PRICES = "prices = { gpt-4o-mini = { input = 1000, output = 1000 } }\n"  # $0.11 for each call


@pytest.fixture
def bench(workspace, upstream, monkeypatch):
    monkeypatch.chdir(workspace.folder)
    return Bench(workspace, upstream)


def failed_story():
    """Step 3 asks to pay with the wrong card, in step 4. Step 5 is the answer."""
    story = Story()
    talk = story.talk(tools=["look", "pay"])
    talk.uses("look")
    talk.uses("pay", "paid", card="gift")
    talk.says("Paid by gift card.")
    return story


def paying_with(*cards):
    """A model that picks each of the cards in turn."""
    choices = itertools.cycle(cards)

    def answer(request):
        messages = request.json["messages"]
        results = sum(message["role"] == "tool" for message in messages)
        if results == 0:
            return 200, JSON, completion(calls=[call("look", {})])
        if results == 1:
            return 200, JSON, completion(calls=[call("pay", {"card": next(choices)})])
        card = "credit" if "credit" in json.dumps(messages) else "gift"
        return 200, JSON, completion(f"Paid by {card} card.")

    return answer


def prover(bench, story=None, mocks=MOCK, suspects=(), **options):
    recording = (story or failed_story()).recording()
    options = ProofOptions(**{"check": CHECK} | options)
    return Prover(recording, bench.options(mocks), options, bench.context, suspects)


@pytest.mark.slow
def test_the_deciding_call_is_named_with_the_counts_on_both_sides(bench):
    provider = bench.serve(paying_with("credit", "credit", "credit", "gift"), "openai")
    story = failed_story()
    steps = story.run().steps
    progress = []
    proof = prover(bench, story).run(progress.append)

    found = proof.explanation
    assert (proof.outcome, found.basis, found.step) == ("step", "replay", steps[3].id)
    assert found.summary.startswith('Step 4, which called pay(card="gift"), decided the failure: ')
    before, after = found.evidence[:2]
    assert (before.step, after.step) == (steps[2].id, steps[4].id)
    assert before.passed > 0
    assert after.passed == 0
    assert min(before.total, after.total) >= 5
    assert before.interval[0] < before.passed / before.total <= before.interval[1]
    assert proof.confidence >= 0.98
    assert proof.calls == len(provider.seen)
    assert [update.replays for update in progress] == list(range(1, proof.replays + 1))
    assert progress[0].spending.usd > 0
    assert progress[-1].spending.usd == pytest.approx(proof.spent_usd)
    assert prover(bench, story).estimate().resumed == 0


@pytest.mark.slow
def test_a_model_that_is_always_wrong_has_no_deciding_step(bench):
    bench.serve(paying_with("gift"), "openai")
    proof = prover(bench).run()
    assert (proof.outcome, proof.explanation.basis, proof.explanation.step) == ("no_step", "replay", None)
    assert "the prompt, the tools or the model" in proof.explanation.summary


@pytest.mark.slow
def test_replays_that_leave_the_recording_are_not_taken_for_failures(bench):
    bench.serve(paying_with("credit", "gift"), "openai")
    progress = []
    proof = prover(bench, mocks=None).run(progress.append)
    assert progress[-1].text.endswith("without a verdict")
    found = proof.explanation
    assert (proof.outcome, found.basis, found.step) == ("unfinished", None, None)
    assert 'pay(card="credit")' in found.evidence[-1].text
    assert "--simulate tools" in found.advice[0]


@pytest.mark.slow
def test_a_proof_that_rests_on_simulation_says_so(bench):
    bench.serve(paying_with("credit"), "openai")
    simulator = bench.serve(says("paid"), "sim")
    options = bench.options(simulate=("tools",), simulator="sim/gpt-4o-mini")
    found = Prover(failed_story().recording(), options, ProofOptions(check=CHECK), bench.context).run().explanation
    assert simulator.seen
    assert (found.basis, found.simulated) == ("replay", True)
    assert [evidence.simulated for evidence in found.evidence[:2]] == [True, False]


AGENT = """
import json, os, sys, urllib.request
import playhead

@playhead.tool
def look():
    open("ran.txt", "a").write("look")
    return "ok"

@playhead.tool
def pay(card):
    open("ran.txt", "a").write(card)
    return "paid"

tools = [{"type": "function", "function": {"name": name}} for name in ("look", "pay")]
messages = [{"role": "user", "content": "Pay"}]
while True:
    body = json.dumps({"model": "gpt-4o-mini", "messages": messages, "tools": tools}).encode()
    url = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
    reply = urllib.request.urlopen(urllib.request.Request(url, body, {"content-type": "application/json"}))
    messages.append(json.load(reply)["choices"][0]["message"])
    if not messages[-1].get("tool_calls"):
        sys.exit("gift" in messages[-1]["content"])
    [call] = messages[-1]["tool_calls"]
    result = globals()[call["function"]["name"]](**json.loads(call["function"]["arguments"]))
    messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
"""


@pytest.mark.slow
def test_a_command_that_failed_is_proved_by_its_exit_code_and_no_tool_runs(bench, workspace, upstream):
    (bench.folder / "agent.py").write_text(AGENT)
    command = (sys.executable, "agent.py")
    workspace.record(upstream(paying_with("gift")), *command, exits=1)
    (bench.folder / "ran.txt").unlink()

    bench.serve(paying_with("credit"), "openai")
    recording = read_tape(bench.folder / "trip.jsonl")
    found = Prover(recording, bench.options(MOCK, command=command), ProofOptions(), bench.context).run().explanation
    assert found.summary.startswith('Step 4, which called pay(card="gift"), decided the failure')
    assert "the command's exit code" in found.evidence[-1].text
    assert not (bench.folder / "ran.txt").exists()


def test_a_provider_that_fails_proves_nothing(bench):
    bench.serve(failing(400), "openai")
    proof = prover(bench).run()
    assert proof.outcome == "unfinished"
    assert "it is down" in proof.explanation.summary
    assert proof.explanation.evidence == ()


@pytest.mark.slow
def test_stages_that_were_replayed_apart_do_not_clear_every_step(bench):
    bench.serve(lambda request: (200, JSON, completion("gift")), "openai")
    story = Story()
    story.talk("Choose a card").says("gift")
    story.talk("Write the receipt").says("gift")
    chained = prover(bench, story, mocks=None)
    assert "stages or sub-agents" in chained.warnings[0]
    proof = chained.run()
    assert proof.outcome == "unfinished"
    assert "command after --" in proof.explanation.advice[0]


@pytest.mark.parametrize(
    ("check", "message"), [(["true"], "the recorded run passes the check"), (["sh", "-c", "exit 7"], "no verdict")]
)
def test_nothing_is_replayed_unless_the_check_fails_the_recorded_run(bench, check, message):
    provider = bench.serve(paying_with("credit"), "openai")
    with pytest.raises(PlayheadError, match=message):
        prover(bench, check=check).run()
    assert provider.seen == []


@pytest.mark.slow
def test_the_evaluator_that_failed_the_run_scores_its_replays(bench):
    bench.serve(paying_with("credit"), "openai")
    bench.configure('evaluators.card.command = ["grep", "-q", "credit"]\nevaluators.other.command = ["false"]')
    story = failed_story()
    story.score(False, name="card", source="evaluator")
    story.score(True, name="other", source="evaluator")
    scored = prover(bench, story, check=())
    assert scored.estimate().scored_by == "the evaluator card"
    assert scored.run().outcome == "step"


@pytest.mark.parametrize(
    ("fail", "message"),
    [
        (lambda story: None, "no evaluator has failed this run"),
        (lambda story: story.score(False), "a person failed this run"),
        (lambda story: story.score(False, name="gone", source="evaluator"), "'gone' failed this run, but is not in"),
        (lambda story: story.score(False, source="check"), "Give that command with --check"),
        (lambda story: story.exits(1), "give the command after --"),
    ],
)
def test_with_nothing_to_score_by_the_error_says_what_to_give(bench, fail, message):
    story = failed_story()
    fail(story)
    with pytest.raises(PlayheadError, match=message):
        prover(bench, story, check=())


def test_a_proof_takes_no_change(bench):
    with pytest.raises(PlayheadError, match="try the change as a fix"):
        Prover(failed_story().recording(), bench.options(system="Be good."), ProofOptions(check=CHECK), bench.context)


def test_the_estimate_sends_nothing_and_a_budget_needs_a_price(bench):
    provider = bench.serve(paying_with("credit"), "openai")
    bench.configure(PRICES)
    estimate = prover(bench, max_replays=50).estimate()
    assert estimate.at_most.calls == 150
    assert estimate.at_most.cost_usd == pytest.approx(150 * 0.11)
    assert 10 <= estimate.replays < estimate.expected.calls < 150

    story = Story()
    talk = story.talk()
    talk.body["model"] = "homemade"
    talk.says("gift")
    with pytest.raises(PlayheadError, match="no price is known for homemade"):
        prover(bench, story, budget=1).run()
    assert provider.seen == []


@pytest.mark.slow
def test_a_higher_budget_resumes_and_repeats_no_replay(bench):
    provider = bench.serve(paying_with("credit"), "openai")
    bench.configure(PRICES)
    story = failed_story()
    short = prover(bench, story, budget=1.2, jobs=1).run()
    assert short.outcome == "unfinished"
    assert "--budget" in short.explanation.advice[0]
    assert 0 < short.spent_usd <= 1.2

    assert prover(bench, story, mocks=MOCK.replace("paid", "done")).estimate().resumed == 0
    assert prover(bench, story, fresh=True).estimate().resumed == 0
    resumed = prover(bench, story, budget=100)
    done = resumed.estimate().resumed
    assert done > 0
    progress = []
    proof = resumed.run(progress.append)
    assert proof.outcome == "step"
    assert progress[0].replays == done + 1
    assert proof.spent_usd == pytest.approx(0.11 * len(provider.seen))


@pytest.mark.slow
def test_a_replay_whose_judge_was_down_is_scored_again_and_not_repeated(bench, monkeypatch):
    monkeypatch.setattr("playhead.replay.side_model._BACKOFF_SECONDS", ())
    provider = bench.serve(paying_with("gift"), "openai")
    verdict = says('{"reason": "Wrong card", "quotes": ["gift card"], "step": 5, "verdict": "fail", "sure": true}')
    down = failing(503)
    bench.serve(one_by_one(verdict, *[down] * 6, verdict), "judge")
    bench.configure('evaluators.card = { judge = "Was the credit card used?", model = "judge/m" }')
    story = failed_story()
    stored = {}
    read_replay = runner._read_replay

    def store(series, recording):
        stored[recording.run] = recording
        return read_replay(series, recording)

    monkeypatch.setattr(runner, "_read_replay", store)
    options = {"check": (), "evaluators": ["card"], "jobs": 1, "read_runs": lambda _: stored}

    interrupted = prover(bench, story, **options).run()
    assert (interrupted.outcome, interrupted.replays, interrupted.calls) == ("unfinished", 1, len(provider.seen))
    resumed = prover(bench, story, max_replays=1, **options).run()
    assert (resumed.explanation.evidence[0].total, len(provider.seen)) == (1, interrupted.calls)


@pytest.mark.slow
def test_the_limit_on_replays_leaves_a_suspect_and_no_proof(bench):
    bench.serve(paying_with("credit"), "openai")
    story = failed_story()
    payment = story.run().steps[3].id
    proof = prover(bench, story, suspects=["unknown", payment], max_replays=4).run()
    found = proof.explanation
    assert (proof.replays, found.basis, found.step, found.suspects[0]) == (4, None, None, payment)
    assert "--max-replays" in found.advice[0]


def test_deleting_the_run_erases_its_saved_replays(bench):
    home = bench.context.home
    path = home.comparisons / "proof.jsonl"
    SavedReplays(path, is_fresh=False).add("failed", "series", ScoredReplay(run="replay", note="Kim's address"))
    erase_from_home(home, {"failed"})
    assert path.read_text().strip() == ""


@pytest.mark.slow
def test_a_cancelled_proof_keeps_its_replays(bench):
    bench.serve(paying_with("credit"), "openai")
    story = failed_story()
    stop = threading.Event()
    with pytest.raises(ReplaysCancelledError):
        prover(bench, story, jobs=1).run(lambda _: stop.set(), stop)
    assert prover(bench, story).estimate().resumed == 1
