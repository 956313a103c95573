import json
import tomllib

import pytest

import playhead
from playhead.proxy.handoffs import HandoffNotice
from playhead.proxy.run_commands import RunCommand, append_run_command
from playhead.proxy.webhooks import build_webhook_body
from playhead.schemas.exchange import now
from support.builders import CHAT
from support.http import JSON, dead_port, wait_for
from support.provider import failing, model, one_by_one, question


def accept(request):
    return 200, JSON, {"code": 0}


def webhook_settings(webhook, more=""):
    return f'[limits]\nrun_steps = 1\n[handoff]\nwebhook = "{webhook.url}/hook/s3cret"\n{more}'


def exceed_limit(proxy, run="job"):
    return [proxy.post(f"/r/{run}/a{CHAT}", question()).status for _ in range(3)]


def wait_until_sent(proxy):
    return wait_for(lambda: not list(proxy.stack.webhook_queue.pending()))


def test_the_webhook_is_called_once_until_the_run_is_resolved(proxy_with, upstream, home, monkeypatch):
    webhook, a = upstream(accept), upstream(model)
    proxy, other = (proxy_with(webhook_settings(webhook), a=a) for _ in range(2))
    monkeypatch.setenv("PLAYHEAD_URL", f"http://127.0.0.1:{proxy.port}")
    assert (exceed_limit(proxy), exceed_limit(other), playhead.handoff("help", run="job")) == (
        [200, 400, 400],
        [200, 400, 400],
        True,
    )
    wait_until_sent(proxy)
    [told] = webhook.seen
    cause = "this run has made 1 model call, and run_steps is 1"
    assert (
        told.json.items()
        >= {"run": "job", "kind": "limit", "cause": cause, "link": "http://dashboard/runs/job"}.items()
    )
    append_run_command(home.run_commands, RunCommand("job", "resolve", now()))
    playhead.handoff(ValueError("no budget"), run="job")
    wait_until_sent(proxy)
    assert [one.json["cause"] for one in webhook.seen] == [cause, "ValueError: no budget"]
    assert not [path for path in home.path.rglob("*") if path.is_file() and b"s3cret" in path.read_bytes()]


@pytest.mark.parametrize("down", [failing(503), lambda request: (200, JSON, {"errcode": 310000})])
def test_a_webhook_that_is_down_is_retried(proxy_with, upstream, down):
    webhook = upstream(one_by_one(down, accept))
    exceed_limit(proxy := proxy_with(webhook_settings(webhook), a=upstream(model)))
    wait_until_sent(proxy)
    first, second = webhook.seen
    assert first.body == second.body


def test_a_webhook_that_hangs_delays_no_call(proxy_with, upstream, stalling):
    webhook = upstream(waiting := stalling())
    exceed_limit(proxy := proxy_with(webhook_settings(webhook), a=upstream(model)))
    wait_for(lambda: webhook.seen)
    assert (exceed_limit(proxy, "next"), len(list(proxy.stack.webhook_queue.pending()))) == ([200, 400, 400], 2)
    webhook.answer = accept
    waiting.let_go()


def test_a_notice_outlasts_its_proxy(proxy_with, upstream):
    webhook, a = upstream(failing(500)), upstream(model)
    exceed_limit(proxy := proxy_with(webhook_settings(webhook), a=a))
    proxy.stack.close()
    webhook.answer, tries = accept, len(webhook.seen)
    wait_until_sent(proxy_with(webhook_settings(webhook), a=a))
    assert len(webhook.seen) == tries + 1


def test_only_the_chosen_kinds_of_notice_are_sent(proxy_with, upstream):
    exceed_limit(
        proxy := proxy_with(webhook_settings(webhook := upstream(accept), 'on = ["handoff"]'), a=upstream(model))
    )
    assert (list(proxy.stack.webhook_queue.pending()), webhook.seen) == ([], [])


def test_a_handoff_with_no_run_or_no_proxy_says_that_nobody_is_told(proxy_with, upstream, monkeypatch, caplog):
    assert playhead.handoff("help") is False
    monkeypatch.setenv("PLAYHEAD_URL", f"http://127.0.0.1:{proxy_with('', a=upstream(model)).port}")
    assert (playhead.handoff("help"), "a handoff needs its run" in caplog.text) == (False, True)


@pytest.mark.parametrize(
    "template",
    [
        '{ msg_type = "text", content = { text = "{run}: {cause}" } }',
        """'{"msg_type": "text", "content": {"text": "{run}: {cause}"}}'""",
    ],
)
def test_a_cause_stays_text_in_a_template(template):
    notice = HandoffNotice("1", "job", "handoff", '", "x": "{link}\n<!channel> @all', "http://dashboard", now())
    body = json.loads(build_webhook_body(notice, tomllib.loads(f"body = {template}")["body"]))
    assert body == {"msg_type": "text", "content": {"text": 'job: ", "x": "{link}\n‹!channel› @ all'}}


def test_a_failure_is_logged_with_its_reason_and_without_the_url(proxy_with, upstream, caplog):
    caplog.set_level("INFO")
    with dead_port() as port:
        settings = f'[limits]\nrun_steps = 1\n[handoff]\nwebhook = "http://127.0.0.1:{port}/hook/s3cret"'
        exceed_limit(proxy_with(settings, a=upstream(model)))
        wait_for(lambda: "tried again" in caplog.text)
    assert "(connection refused)" in caplog.text
    assert "s3cret" not in caplog.text


def test_a_redirect_is_not_followed_and_the_urls_password_becomes_basic_auth(proxy_with, upstream, caplog):
    caplog.set_level("INFO")
    elsewhere = upstream(accept)
    webhook = upstream(lambda request: (307, {"location": elsewhere.url}, b""))
    settings = webhook_settings(webhook).replace("http://", "http://user:pass@")
    exceed_limit(proxy_with(settings, a=upstream(model)))
    wait_for(lambda: "(status 307)" in caplog.text)
    assert webhook.seen[0].headers["authorization"] == "Basic dXNlcjpwYXNz"
    assert elsewhere.seen == []
    assert "s3cret" not in caplog.text
