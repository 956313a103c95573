"""`playhead why`, as a real process on runs that went through `playhead serve`."""

import itertools
import json
import signal
import threading
from subprocess import PIPE

import pytest

from support.http import JSON, PATIENCE, fetch, wait_for
from support.provider import call, completion

pytestmark = pytest.mark.slow

TOOLS = [
    {"type": "function", "function": {"name": name, "description": text, "parameters": {"type": "object"}}}
    for name, text in [("get_order", "Look up an order."), ("refund_order", "Refund an order.")]
]
PROVE = ("--prove", "--check", "grep -q card", "--mock", "refund_order=ok")


class RefundModel:
    """Looks an order up, and refunds it to the next of `targets`. It uses the card if its prompt says so."""

    def __init__(self):
        self.targets = itertools.repeat("card")
        self.calls = 0
        self.may_answer = threading.Event()
        self.may_answer.set()
        self.pause_at = None

    def __call__(self, request):
        self.calls += 1
        if self.calls == self.pause_at:
            self.may_answer.clear()
        self.may_answer.wait(PATIENCE)
        messages = request.json["messages"]
        results = sum(message["role"] == "tool" for message in messages)
        if results == 0:
            return 200, JSON, completion(calls=[call("get_order", {"order": 7})])
        if results == 1:
            target = "card" if "card" in messages[0]["content"] else next(self.targets)
            return 200, JSON, completion(calls=[call("refund_order", {"to": target})])
        target = json.loads(messages[-2]["tool_calls"][0]["function"]["arguments"])["to"]
        return 200, JSON, completion(f"Refunded to your {target}.")


class Shop:
    """A running `serve`, with one run that refunded to a voucher and was scored as failed."""

    def __init__(self, workspace, upstream):
        self.workspace = workspace
        self.model = RefundModel()
        self._upstream = ("--upstream", f"up={upstream(self.model).url}")
        self.served = workspace.serve(*self._upstream)
        self.record("wrong", "voucher", passed=False)

    def record(self, run, target, passed):
        self.model.targets = itertools.repeat(target)
        messages = [{"role": "system", "content": "Give refunds."}, {"role": "user", "content": "Refund order 7."}]
        for _ in range(3):
            body = {"model": "gpt-4o-mini", "messages": messages, "tools": TOOLS}
            reply = self.served.post("/up/chat/completions", body, {"x-playhead-run": run})
            messages.append(reply.json["choices"][0]["message"])
            for asked in messages[-1].get("tool_calls") or ():
                messages.append({"role": "tool", "tool_call_id": asked["id"], "content": "ok"})
        self.served.settle()
        fetch(self.served.dashboard_port, "POST", f"/api/runs/{run}/scores", {"ok": passed}, JSON)
        self.served.settle()
        self.model.targets = itertools.cycle(["card", "voucher"])
        self.model.calls = 0

    def why(self, *arguments, exits=0):
        return self.workspace.cli("why", *self._upstream, *arguments, exits=exits)

    def start_why(self, *arguments):
        return self.workspace.start(["why", *self._upstream, *arguments], stdout=PIPE, stderr=PIPE, text=True)

    def refund_step(self):
        steps = self.served.api("runs/wrong")["steps"]
        return next(step["id"] for step in steps if step["tool"] and step["tool"]["name"] == "refund_order")


@pytest.fixture
def shop(workspace, upstream):
    return Shop(workspace, upstream)


def test_a_passing_run_turns_no_evidence_into_a_contrast(shop):
    unknown = json.loads(shop.why("wrong", "--json", exits=3).stdout)
    assert (unknown["step"], unknown["basis"]) == (None, None)
    assert unknown["advice"]
    shop.why(exits=3)

    shop.record("right", "card", passed=True)
    answer = json.loads(shop.why("wrong", "--json").stdout)
    assert (answer["step"], answer["basis"]) == (shop.refund_step(), "contrast")
    assert answer == shop.served.api("runs/wrong/why")
    assert 'to="voucher"' in shop.why("wrong").stdout
    [group] = json.loads(shop.why("--since", "1d", "--json").stdout)["groups"]
    assert (group["tool"], group["runs"]) == ("refund_order", ["wrong"])
    assert shop.model.calls == 0


def test_a_proof_is_estimated_resumed_and_stored(shop):
    estimate = json.loads(shop.why("wrong", *PROVE, "--dry-run", "--json").stdout)
    assert estimate["proof"]["expected"]["cost_usd"] > 0
    assert shop.model.calls == 0

    shop.model.pause_at = 10
    interrupted = shop.start_why("wrong", *PROVE, "-j", "1")
    wait_for(lambda: shop.model.calls >= 10)
    interrupted.send_signal(signal.SIGINT)
    assert "Run the same command again" in interrupted.communicate(timeout=PATIENCE)[1]
    assert interrupted.returncode == 130
    shop.model.may_answer.set()

    resumed = shop.why("wrong", *PROVE, "--json")
    assert "Already done" in resumed.stderr
    answer = json.loads(resumed.stdout)
    assert (answer["step"], answer["basis"], answer["proof"]["outcome"]) == (shop.refund_step(), "replay", "step")
    assert shop.served.api("runs/wrong/why")["summary"] == answer["summary"]


def test_replays_that_leave_the_recording_prove_nothing(shop):
    output = shop.why("wrong", "--prove", "--check", "grep -q card", exits=3).stdout
    assert "prove nothing yet" in output
    assert "--simulate tools" in output


def test_a_fix_is_tried_and_then_saved_without_more_calls(shop):
    shop.record("right", "card", passed=True)
    fix = ("wrong", "--replace", "Give refunds=Refund to the card", *PROVE[1:])
    report = json.loads(shop.why(*fix, "--json").stdout)["fix"]
    assert (report["verdict"], report["before"]["passed"], report["after"]["passed"]) == ("helps", 10, 20)
    assert [check["result"] for check in report["similar"]] == ["passes"]

    shop.model.calls = 0
    shop.why(*fix, "--suite", "fixes.toml")
    assert shop.model.calls == 0
    assert "[[case]]" in (shop.workspace.folder / "fixes.toml").read_text()


def test_flags_that_do_not_go_together_are_refused(shop):
    (shop.workspace.folder / "trip.jsonl").touch()
    for arguments, advice in [
        (["--prove"], "Name it"),
        (["wrong", "--tag", "a=b"], "not both"),
        (["wrong", "right"], "takes one run"),
        (["trip.jsonl"], "playhead import"),
        (["wrong", "--check", "true"], "Add --prove"),
        (["wrong", "--dry-run"], "nothing to estimate"),
        (["wrong", "--suite", "s.toml"], "Give the fix"),
        (["wrong", "--prove"], "Add --check"),
        (["wrong", "--prove", "--replace", "a=b"], "Prove the cause first"),
    ]:
        assert advice in shop.why(*arguments, exits=2).stderr
    assert shop.model.calls == 0
