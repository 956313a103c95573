import asyncio
import contextlib
import json
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

import playhead
from playhead.proxy.run_commands import RunCommand, RunCommandLog, append_run_command
from playhead.proxy.transports.stack import TransportStack
from playhead.schemas.exchange import now
from support.builders import CHAT, config_of
from support.http import PATIENCE, wait_for
from support.processes import KEY
from support.provider import chunk, failing, model, one_by_one, question, says

JOB = f"/r/job/a{CHAT}"
PRICED = '[prices]\n"*" = { input = 10_000, output = 0 }\n'  # a dollar a call


def statuses(proxy, times, path=JOB, **more):
    return [proxy.post(path, question(f"Turn {n}", **more)).status for n in range(times)]


@pytest.mark.parametrize("limit", ["run_steps = 2", "run_tokens = 220", "run_cost_usd = 1.5"])
@pytest.mark.parametrize("more", [{}, {"stream": True, "stream_options": {"include_usage": True}}])
def test_a_run_is_refused_at_its_limit_and_others_are_not(proxy_with, upstream, limit, more):
    proxy = proxy_with(f"{PRICED}[limits]\n{limit}", a=(a := upstream(model)))
    assert (statuses(proxy, 6, **more), len(a.seen)) == ([200, 200, 400, 400, 400, 400], 2)
    run = proxy.run()
    assert (run.status, run.stopped, run.attention.kind) == ("failed", True, "limit")
    assert [(one.kind, limit.split()[0] in one.message) for one in run.findings] == [("limit", True)]
    assert statuses(proxy, 1, f"/r/other/a{CHAT}") + statuses(proxy, 3, f"/a{CHAT}") == [200] * 4


def test_the_sdk_shows_a_refusal_and_does_not_retry_it(proxy_with, upstream):
    proxy = proxy_with("[limits]\nrun_steps = 1", a=upstream(model))
    with openai.OpenAI(base_url=f"http://127.0.0.1:{proxy.port}/r/job/a", api_key=KEY) as client:
        client.chat.completions.create(**question())
        with pytest.raises(openai.BadRequestError, match=r"run_steps is 1\. To let it go on: playhead resolve"):
            client.chat.completions.create(**question())
    assert len(proxy.entries.exchanges()) == 2


def test_a_cost_limit_that_meets_an_unpriced_model_is_a_finding(proxy_with, upstream):
    proxy = proxy_with("[limits]\nrun_cost_usd = 0.000001", a=upstream(model))
    assert statuses(proxy, 3, model="home-made") == [200] * 3
    [finding] = proxy.run().findings
    assert (finding.kind, finding.class_) == ("limit", "advice")
    assert finding.message == "run_cost_usd cannot count the calls to home-made, since no price is known for it"


def test_a_stream_with_no_usage_counts_by_an_estimate(proxy_with, upstream):
    proxy = proxy_with("[limits]\nrun_tokens = 5", a=upstream(model))
    assert statuses(proxy, 2, stream=True) == [200, 400]
    assert "counts an estimate" in proxy.run().findings[0].message


def test_run_seconds_cancels_a_call_in_flight(proxy_with, upstream, stalling):
    proxy = proxy_with("[limits]\nrun_seconds = 0.2", a=upstream(stalling()))
    reply = proxy.post(JOB, question())
    assert (reply.status, proxy.step(reply).error.kind, statuses(proxy, 1)) == (400, "limit", [400])


def test_a_stop_cancels_calls_in_flight_and_holds_until_it_is_lifted(proxy_with, upstream, stalling, home):
    a = upstream(waiting := stalling())
    proxy = proxy_with("", a=a)
    calls = [proxy.begin(path, question()) for path in (JOB, "/r/job/a/search", f"/r/other/a{CHAT}")]
    wait_for(lambda: len(a.seen) == 3)
    append_run_command(home.run_commands, RunCommand("job", "stop", now(), "wrong customer"))
    for call in calls[:2]:
        response = call.getresponse()
        assert (response.status, response.headers["x-should-retry"]) == (400, "false")
        assert b"a person stopped this run (wrong customer)" in response.read()
    waiting.let_go()
    assert (calls[2].getresponse().status, statuses(proxy, 1), statuses(proxy_with("", a=a), 1)) == (200, [400], [400])
    append_run_command(home.run_commands, RunCommand("job", "resolve", now()))
    assert statuses(proxy, 1) == [400]
    append_run_command(home.run_commands, RunCommand("job", "resume", now()))
    assert statuses(proxy, 1) == [200]
    for call in calls:
        call.close()


def test_a_stopped_stream_raises_in_the_sdk(proxy_with, upstream, stalling, home):
    proxy = proxy_with("", a=upstream(stalling(chunk(content="Once"))))
    with openai.OpenAI(base_url=f"http://127.0.0.1:{proxy.port}/r/job/a", api_key=KEY) as client:
        stream = client.chat.completions.create(**question(), stream=True)
        next(stream)
        append_run_command(home.run_commands, RunCommand("job", "stop", now()))
        with pytest.raises(openai.APIError, match="a person stopped this run"):
            next(stream)
    run = proxy.run()
    assert (run.steps[0].text, run.status, run.cause.kind, run.attention) == ("Once", "failed", "limit", None)


def test_a_resumed_run_counts_from_zero(proxy_with, upstream, home):
    proxy = proxy_with("[limits]\nrun_steps = 1", a=upstream(model))
    assert statuses(proxy, 2) == [200, 400]
    append_run_command(home.run_commands, RunCommand("job", "resume", now()))
    assert statuses(proxy, 2) == [200, 400]


def test_a_cut_line_in_the_run_commands_spoils_no_other_command(home):
    home.run_commands.write_bytes(b'\xff\n{"run": "a", "kind": "st')
    book = RunCommandLog(home.run_commands)
    book.refresh()
    append_run_command(home.run_commands, order := RunCommand("b", "stop", now()))
    book.refresh()
    assert (book.stop_of("a"), book.stop_of("b")) == (None, order)
    home.run_commands.unlink()
    book.refresh()
    assert book.stop_of("b") is None


def test_calls_over_the_cap_wait_in_a_bounded_queue(proxy_with, upstream, stalling):
    a = upstream(waiting := stalling())
    proxy = proxy_with("", a=(a, {"max_concurrent": 1, "max_queue": 2}))
    calls = []
    for n in range(3):
        calls.append(proxy.begin(f"/a{CHAT}", question(str(n))))
        wait_for(lambda: len(proxy.entries.exchanges()) == len(calls) and a.seen)
    over = proxy.post(f"/a{CHAT}", question())
    assert (over.status, proxy.step(over).error.kind, len(a.seen)) == (429, "queue_full", 1)
    calls.pop(1).close()
    wait_for(lambda: proxy.entries.exchanges()[1].fault)
    waiting.let_go()
    for call in calls:
        with contextlib.closing(call):
            assert call.getresponse().read()
    assert [one.json["messages"][0]["content"] for one in a.seen] == ["0", "2"]
    assert (proxy.entries.exchanges()[2].attempts[0].wait_ms > 0, statuses(proxy, 2)) == (True, [200, 200])


def test_a_full_queue_sends_a_routed_call_to_the_next_candidate(proxy_with, upstream, stalling):
    settings = """
        models = { first = { upstream = "a", name = "m-a" }, spare = { upstream = "b", name = "m-b" } }
        routes = [{ name = "r", candidates = ["first", "spare"] }]"""
    a = upstream(stalling())
    proxy = proxy_with(settings, a=(a, {"max_concurrent": 1, "queue_seconds": 0.05}), b=upstream(model))
    with contextlib.closing(proxy.begin(f"/a{CHAT}", question())):
        wait_for(lambda: a.seen)
        step = proxy.step(proxy.post(f"/a{CHAT}", question()))
    assert step.route.reason.endswith("it fell back to 'spare', since 'first' (queue full) failed")


def test_legacy_completions_count_as_steps(proxy_with, upstream):
    proxy = proxy_with("limits = { run_steps = 2, run_tokens = 9 }", a=upstream(lambda request: (200, {}, b"{}")))
    assert [proxy.post("/r/old/a/completions", {"prompt": "x"}).status for _ in range(3)] == [200, 200, 400]


def in_parallel(proxy, times, **more):
    def post(n):
        return proxy.post(JOB, question(f"Part {n:02} " + "word " * 78, **more)).status

    with ThreadPoolExecutor(times) as pool:
        return sorted(pool.map(post, range(times)))


def slowly(request):
    time.sleep(0.05)
    return model(request)


@pytest.mark.parametrize("limit", ["run_cost_usd = 3.0", "run_tokens = 330"])
def test_parallel_calls_do_not_overshoot_a_limit(proxy_with, upstream, limit):
    proxy = proxy_with(f"{PRICED}[limits]\n{limit}", a=(a := upstream(slowly)))
    assert (in_parallel(proxy, 20, max_tokens=10), len(a.seen)) == ([200] * 3 + [400] * 17, 3)


def test_a_call_that_its_client_gave_up_on_counts(proxy_with, upstream):
    answered = threading.Event()
    a = upstream(lambda request: answered.wait(PATIENCE) and model(request))
    proxy = proxy_with("[limits]\nrun_tokens = 1000", a=a)
    body = json.dumps(question() | {"max_tokens": 1000}).encode()
    with socket.create_connection(("127.0.0.1", proxy.port)) as client:
        client.sendall(b"POST /r/job/a%b HTTP/1.1\r\nhost: localhost\r\n" % CHAT.encode())
        client.sendall(b"content-length: %d\r\n\r\n%b" % (len(body), body))
        wait_for(lambda: a.seen)
    assert statuses(proxy, 1) == [400]
    answered.set()


def test_an_estimate_that_is_too_high_makes_calls_wait_and_refuses_none(proxy_with, upstream):
    proxy = proxy_with("[limits]\nrun_tokens = 5000", a=upstream(slowly))
    assert in_parallel(proxy, 6, max_tokens=64_000) == [200] * 6


def test_counts_outlive_the_proxy_until_the_run_is_resumed(start_proxy, upstream, home):
    config = config_of(f"{PRICED}[limits]\nrun_cost_usd = 3.0", a={"url": upstream(model).url})

    def with_a_new_proxy(times):
        stack = TransportStack(home, {}, look_up=lambda steps: {})
        found = statuses(start_proxy(config, stack=stack), times)
        stack.close()
        return found

    assert (with_a_new_proxy(2), with_a_new_proxy(2)) == ([200, 200], [200, 400])
    append_run_command(home.run_commands, RunCommand("job", "resume", now()))
    assert (with_a_new_proxy(2), with_a_new_proxy(2)) == ([200, 200], [200, 400])


def chat_on(proxy, body):
    reply = proxy.post(f"/a{CHAT}", body)
    if reply.status == 200:
        body["messages"] += [reply.json["choices"][0]["message"], {"role": "user", "content": "Go on"}]
    return reply.status


def test_a_conversation_with_no_label_meets_its_limit_and_others_do_not(proxy_with, upstream):
    proxy = proxy_with("[limits]\nrun_steps = 3", a=upstream(says("And so on")))
    runaway, other = question("Tell me all"), question("Tell me a little")
    assert [chat_on(proxy, runaway) for _ in range(5)] == [200, 200, 200, 400, 400]
    assert [chat_on(proxy, other) for _ in range(2)] == [200, 200]


def test_a_failing_first_request_does_not_use_up_the_limit_of_others_with_the_same_text(proxy_with, upstream):
    proxy = proxy_with("[limits]\nrun_steps = 2", a=upstream(one_by_one(failing(503), failing(503), model)))
    assert [proxy.post(f"/a{CHAT}", question()).status for _ in range(4)] == [503, 503, 400, 200]


@pytest.mark.parametrize("halt", ["stop", "limit"])
@pytest.mark.parametrize("is_async", [False, True])
def test_a_halted_runs_hooked_tool_does_not_run(proxy_with, upstream, home, monkeypatch, halt, is_async):
    proxy, paid = proxy_with("[limits]\nrun_steps = 1", a=upstream(model)), []
    monkeypatch.setenv("PLAYHEAD_URL", f"http://127.0.0.1:{proxy.port}/r/job")

    async def pay_later():
        paid.append(1)

    def pay():
        return asyncio.run(playhead.tool(pay_later)()) if is_async else playhead.tool(lambda: paid.append(1))()

    assert statuses(proxy, 1) == [200]
    pay()  # the last call that is allowed still gets its tools
    if halt == "stop":
        append_run_command(home.run_commands, RunCommand("job", "stop", now()))
    else:
        assert statuses(proxy, 1) == [400]
    with pytest.raises(playhead.RunStoppedError, match="playhead resolve --resume"):
        pay()
    assert (paid, proxy.run().cause.kind) == ([1], "limit")
