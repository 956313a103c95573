import json
import tomllib

import pytest

import playhead
from playhead.proxy.run_commands import RunCommand, append_run_command
from playhead.proxy.webhooks import Notice, build_webhook_body
from playhead.schemas.exchange import now
from support.builders import CHAT
from support.http import JSON, wait_for
from support.provider import failing, model, one_by_one, question


def taking(request):
    return 200, JSON, {"code": 0}


def hooked(people, more=""):
    return f'[limits]\nrun_steps = 1\n[handoff]\nwebhook = "{people.url}/hook/s3cret"\n{more}'


def overrun(proxy, run="job"):
    return [proxy.post(f"/r/{run}/a{CHAT}", question()).status for _ in range(3)]


def delivered(proxy):
    return wait_for(lambda: not list(proxy.steering.webhook_queue.pending()))


def test_it_is_told_once_until_the_run_is_resolved(steered, upstream, home, monkeypatch):
    people, a = upstream(taking), upstream(model)
    proxy, other = (steered(hooked(people), a=a) for _ in range(2))
    monkeypatch.setenv("PLAYHEAD_URL", f"http://127.0.0.1:{proxy.port}")
    assert (overrun(proxy), overrun(other), playhead.handoff("help", run="job")) == (
        [200, 400, 400],
        [200, 400, 400],
        True,
    )
    delivered(proxy)
    [told] = people.seen
    cause = "this run has made 1 model call, and run_steps is 1"
    assert (
        told.json.items()
        >= {"run": "job", "kind": "limit", "cause": cause, "link": "http://dashboard/runs/job"}.items()
    )
    append_run_command(home.run_commands, RunCommand("job", "resolve", now()))
    playhead.handoff(ValueError("no budget"), run="job")
    delivered(proxy)
    assert [one.json["cause"] for one in people.seen] == [cause, "ValueError: no budget"]
    assert not [path for path in home.path.rglob("*") if path.is_file() and b"s3cret" in path.read_bytes()]


@pytest.mark.parametrize("down", [failing(503), lambda request: (200, JSON, {"errcode": 310000})])
def test_one_that_is_down_is_tried_again(steered, upstream, down):
    people = upstream(one_by_one(down, taking))
    overrun(proxy := steered(hooked(people), a=upstream(model)))
    delivered(proxy)
    first, second = people.seen
    assert first.body == second.body


def test_one_that_hangs_delays_no_call(steered, upstream, stalling):
    people = upstream(waiting := stalling())
    overrun(proxy := steered(hooked(people), a=upstream(model)))
    wait_for(lambda: people.seen)
    assert (overrun(proxy, "next"), len(list(proxy.steering.webhook_queue.pending()))) == ([200, 400, 400], 2)
    people.answer = taking
    waiting.let_go()


def test_a_notice_outlasts_its_proxy(steered, upstream):
    people, a = upstream(failing(500)), upstream(model)
    overrun(proxy := steered(hooked(people), a=a))
    proxy.steering.close()
    people.answer, tries = taking, len(people.seen)
    delivered(steered(hooked(people), a=a))
    assert len(people.seen) == tries + 1


def test_only_the_kinds_that_are_asked_for_are_told(steered, upstream):
    overrun(proxy := steered(hooked(people := upstream(taking), 'on = ["handoff"]'), a=upstream(model)))
    assert (list(proxy.steering.webhook_queue.pending()), people.seen) == ([], [])


def test_a_handoff_with_no_run_or_no_proxy_says_that_nobody_is_told(steered, upstream, monkeypatch, caplog):
    assert playhead.handoff("help") is False
    monkeypatch.setenv("PLAYHEAD_URL", f"http://127.0.0.1:{steered('', a=upstream(model)).port}")
    assert (playhead.handoff("help"), "a handoff needs its run" in caplog.text) == (False, True)


@pytest.mark.parametrize(
    "template",
    [
        '{ msg_type = "text", content = { text = "{run}: {cause}" } }',
        """'{"msg_type": "text", "content": {"text": "{run}: {cause}"}}'""",
    ],
)
def test_a_cause_stays_text_in_a_template(template):
    notice = Notice("1", "job", "handoff", '", "x": "{link}\n<!channel> @all', "http://dashboard", now())
    body = json.loads(build_webhook_body(notice, tomllib.loads(f"body = {template}")["body"]))
    assert body == {"msg_type": "text", "content": {"text": 'job: ", "x": "{link}\n‹!channel› @ all'}}
