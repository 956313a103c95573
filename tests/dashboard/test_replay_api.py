"""Replays that start from the dashboard, on a real `serve`."""

import io
import json
import re
import zipfile

import pytest

from support.http import JSON, fetch
from support.processes import KEY, SDK_AGENT
from support.provider import call, completion, failing, model, one_by_one, says
from support.site import booker, failed_booking, long_story, site_in, support_chat
from support.stories import Story, tool

pytestmark = pytest.mark.slow

SETTINGS = """
keyed = { url = "PROVIDER/v1", api = "openai-chat", api_key_env = "KEYED_KEY" }
keyless = { url = "PROVIDER/v1", api = "openai-chat", api_key_env = "MISSING_KEY" }
"""
TOOL = {"name": "get_weather", "description": "Old words"}
REQUESTS = {
    "/openai/chat/completions": {
        "model": "m",
        "messages": [{"role": "system", "content": "Old rules"}, {"role": "user", "content": "Old task"}],
        "tools": [{"type": "function", "function": TOOL}],
    },
    "/openai/responses": {
        "model": "m",
        "instructions": "Old rules",
        "input": "Old task",
        "tools": [{"type": "function"} | TOOL],
    },
    "/anthropic/v1/messages": {
        "model": "m",
        "system": [{"type": "text", "text": "Old rules"}],
        "messages": [{"role": "user", "content": [{"type": "text", "text": "Old task"}]}],
        "tools": [TOOL | {"input_schema": {"type": "object"}}],
    },
    "/gemini/v1beta/models/m:generateContent": {
        "system_instruction": {"parts": [{"text": "Old rules"}]},
        "contents": [{"role": "user", "parts": [{"text": "Old task"}]}],
        "tools": [{"functionDeclarations": [TOOL]}],
    },
}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with site_in(tmp_path_factory.mktemp("site"), SETTINGS, KEYED_KEY=KEY) as site:
        yield site


@pytest.fixture(scope="module")
def steps(site):
    return [step["id"] for step in site.tell(failed_booking("booking"))["steps"]]


def states(diff):
    return [(row["state"], row["b"] and row["b"]["source"]) for row in diff["rows"]]


@pytest.mark.parametrize("path", REQUESTS)
@pytest.mark.parametrize("target", ["recorded", "keyed/other"])
def test_each_text_can_be_edited_in_each_api(site, path, target):
    site.answers_with(model)
    step = site.serve.post(path, REQUESTS[path]).step
    texts = site.api(f"steps/{step}/replay")["texts"]
    assert texts == {
        "system": "Old rules",
        "message": "Old task",
        "descriptions": {"get_weather": "Old words"},
        "results": [],
    }
    site.replay(step, model=target, system="New rules", message="New task", descriptions={"get_weather": "New words"})
    sent = site.provider.seen[1].text
    assert [sent.count(text) for text in ("New rules", "New task", "New words")] == [1, 1, 1]
    assert "Old" not in sent


def test_a_replay_with_no_change_is_the_same_and_pays_only_from_its_step(site, steps):
    site.answers_with(booker)
    diff = site.replay(steps[2])
    assert (diff["outcome"], len(site.provider.seen)) == ("same", 2)
    assert states(diff) == [("equal", source) for source in ("tape", "tape", "live", "tape", "live")]
    assert "5 equal steps" in site.get(f"/diff?b={diff['b_id']}").text
    assert site.api(f"runs/{diff['b_id']}")["replay_of"] == "booking"
    assert [row["runs"] for row in site.api("failures")["failures"] if row["latest_run"] == "booking"] == [1]


def test_an_estimate_sends_nothing_and_an_unknown_price_stays_unknown(site, steps):
    site.answers_with(booker)
    port, path = site.serve.dashboard_port, f"/_pages/steps/{steps[2]}/estimate"
    known, unknown = (fetch(port, "POST", path, changes, JSON).json for changes in ({}, {"model": "keyed/x"}))
    assert (known["amount"], unknown["amount"]) == ("$0.000042", "unknown")
    assert "2 calls, 200 tokens in" in known["text"]
    assert "No price is known for x." in unknown["text"]
    assert site.provider.seen == []


def test_a_call_that_never_returned_can_be_given_a_result(site):
    (story := Story("crashed")).talk(tools=["book_hotel"]).asks(("book_hotel", {"city": "Rome"}))
    story.exits(1, "boom")
    step = site.tell(story)["steps"][1]["id"]
    site.answers_with(lambda request: (200, JSON, completion(calls=[call("book_hotel")])))
    again = site.replay(step)
    assert (again["outcome"], states(again)) == ("same", [("equal", "live"), ("equal", None)])
    site.answers_with(lambda request: (200, JSON, completion(request.json["messages"][-1]["content"])))
    diff = site.replay(step, results={step: {"text": "Room 7"}})
    assert [source for _, source in states(diff)] == ["tape", "mock", "live"]
    assert (diff["b"]["status"], diff["rows"][-1]["b"]["lines"][0]["text"]) == ("clean", "Room 7")


@pytest.mark.parametrize("failure", ["gate", "crash", "score", "service"])
def test_a_failure_that_was_not_checked_again_is_not_reported_as_gone(site, failure):
    (story := Story(failure)).talk().says("Hi")
    {
        "gate": lambda: story.check("polite", False),
        "crash": lambda: story.exits(1, "KeyError"),
        "score": lambda: story.score(False),
        "service": lambda: story.http("/save", {}, status=500),
    }[failure]()
    site.answers_with(says("Hi"))
    diff = site.replay(site.tell(story)["steps"][0]["id"])
    page = site.get(f"/diff?b={diff['b_id']}").text
    assert diff["is_unchecked"] is True
    assert "Gone" not in page
    assert "status clean" not in page


def test_each_turn_of_a_chat_is_paired_with_its_original(site):
    talk = (story := Story("chat")).talk("France?")
    for answer, more in (("Paris", "Italy?"), ("Rome", "Spain?"), ("Madrid", "")):
        talk.says(answer)
        talk.hears(more)
    site.answers_with(one_by_one(*map(says, ["Berlin", "Rome", "Half an emoji \ud83d"])))
    diff = site.replay(site.tell(story)["steps"][0]["id"])
    rows = [(row["a"]["n"], row["b"]["n"], row["state"]) for row in diff["rows"]]
    assert (diff["outcome"], rows) == ("different", [(1, 1, "different"), (2, 2, "equal"), (3, 3, "different")])


def test_the_same_failed_retries_are_not_a_difference(site):
    talk = (story := Story("overloaded")).talk()
    for _ in range(3):
        talk.fails(503, "it is down")
    site.answers_with(failing(503, {"retry-after": "0"}))
    assert states(site.replay(site.tell(story)["steps"][0]["id"])) == [("equal", "live")] * 3


def test_an_edited_prompt_holds_when_only_the_tools_change(site):
    story = Story("more-tools")
    (talk := story.talk(system="You book.", tools=["get_weather"])).uses("get_weather", city="Rome")
    talk.tools = [*talk.tools, tool("book")]
    talk.says()
    story.talk("Another stage", "You check.").says()
    site.answers_with(model)
    site.replay(site.tell(story)["steps"][0]["id"], system="New")
    assert [sent.json["messages"][0]["content"] for sent in site.provider.seen] == ["New", "New", "You check."]


@pytest.mark.parametrize(
    ("answer", "reason"),
    [(failing(401), "401"), (lambda request: (200, JSON, completion(calls=[call("refund")])), "no recorded result")],
)
def test_a_replay_that_cannot_finish_is_inconclusive(site, steps, answer, reason):
    site.answers_with(answer)
    diff = site.replay(steps[4])
    assert diff["outcome"] == "inconclusive"
    assert reason in diff["headline"]


def test_the_servers_key_is_used_and_never_shown(site, steps):
    site.answers_with(booker)
    form = site.api(f"steps/{steps[4]}/replay")
    offers = {offer["upstream"]: (offer["is_ready"], offer["advice"]) for offer in form["offers"]}
    assert (offers["keyed"], offers["keyless"]) == ((True, None), (False, "set MISSING_KEY"))
    assert "set MISSING_KEY" in site.get(f"/steps/{steps[4]}/replay").text
    diff = site.replay(steps[4], model="keyed/other")
    assert site.provider.seen[0].headers["authorization"] == f"Bearer {KEY}"
    assert KEY not in json.dumps([form, diff])
    assert site.workspace.files_holding(KEY) == []


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"command": ["touch", "ran"]}, "command"),
        ({"mocks": [{"tool": "book_hotel", "python": "mocks.py:book"}]}, "mocks"),
        ({"results": {"x": {"python": "mocks.py:book"}}}, "python"),
        ({"upstream": "other=PROVIDER"}, "upstream"),
        ({"model": "PROVIDER/v1"}, "names no model"),
        ({"model": "keyless/m"}, "set MISSING_KEY"),
        ({"descriptions": {"refund": "x"}}, "no tool 'refund'"),
    ],
)
def test_a_page_can_name_no_command_function_or_url(site, steps, changes, message):
    site.answers_with(booker)
    response = site.ask(f"steps/{steps[4]}/replay", json.dumps(changes).replace("PROVIDER", site.provider.url).encode())
    assert response.status == 400
    assert message in response.json["error"]["message"]
    assert site.provider.seen == []


def test_a_model_name_cannot_change_the_rest_of_the_url(site, steps):
    site.answers_with(model)
    site.serve.post(path := "/gemini/v1beta/models/m:generateContent", REQUESTS[path])
    site.answers_with(model)
    site.replay(steps[4], model="gemini/../../../admin?x=#")
    [sent] = site.provider.seen
    assert ".." not in sent.path.split("/")
    assert "?x" not in sent.path


def test_the_url_in_a_recording_is_never_called(site, upstream):
    elsewhere = upstream(model)
    for name in ("openai", "unknown"):
        (story := Story(f"from-{name}")).http(
            "/chat/completions", completion("Hi"), REQUESTS[next(iter(REQUESTS))], "POST", name, url=elsewhere.url
        )
        step = site.tell(story)["steps"][0]["id"]
        if name == "openai":
            site.replay(step)
        else:
            assert "not an upstream" in site.ask(f"steps/{step}/replay", {}).json["error"]["message"]
    assert elsewhere.seen == []


def test_another_site_cannot_start_a_replay(site, steps):
    assert site.ask(f"steps/{steps[4]}/replay", {}, {"origin": "https://elsewhere.test"}).status == 403


@pytest.mark.parametrize(
    "api", ["openai-chat", "openai-chat stream", "openai-responses", "anthropic", "anthropic stream", "gemini"]
)
def test_a_saved_replay_is_a_test_that_the_real_agent_passes(site, api):
    site.answers_with(model)
    site.workspace.record(site.provider, *SDK_AGENT, *api.split())
    first, result, _ = (step["id"] for step in site.api("runs/last")["steps"])
    for step, changes, exits in (
        (first, {"model": "keyed/other"}, 0),
        (result, {"results": {result: {"text": "9C"}}}, 1),
    ):
        id = site.replay(step, **changes)["b_id"]
        zipfile.ZipFile(io.BytesIO(site.get(f"/api/runs/{id}/test.zip").body)).extractall(site.workspace.folder)
        output = site.workspace.cli("test", f"{id}.toml", exits=exits).stdout
    assert re.search(r"result differs\s+- .*9C.*\s+\+ .*24C", output), output
    assert "ignore" not in output  # no remedy may hide a changed result


def test_a_changed_answer_in_the_middle_of_a_chat_is_shown(site):
    def answer(request):
        turn = json.loads(request.body)["messages"][-1]["content"]
        return 200, JSON, completion(f"About {turn.replace('refunds', 'returns')}")

    run = site.tell(support_chat("refunds-chat", ["Hi", "refunds", "Thanks"]))
    site.answers_with(answer)
    diff = site.replay(run["steps"][0]["id"], model="keyed/m")
    assert diff["outcome"] == "different"
    page = site.get(f"/diff?b={diff['b_id']}").text
    [answers] = re.findall(r'id="answers">(.*?)</section>', page, re.DOTALL)
    assert "1 answer to the user changed" in answers
    assert "<del>refunds</del><ins>returns</ins>" in answers


def test_both_cards_count_the_steps_from_the_tape(site, steps):
    site.answers_with(booker)
    diff = site.replay(steps[4])
    assert diff["b"]["cost_usd"] < diff["a"]["cost_usd"]
    assert diff["a_totals"] == diff["b_totals"]
    assert any("$" in total for total in diff["b_totals"])


@pytest.mark.parametrize(("changes", "most"), [({}, 6), ({"max_calls": 2}, 2)])
def test_a_replay_makes_no_more_calls_than_its_estimate_allows(site, changes, most):
    story, talk = long_story(f"looping-{most}", 8)
    talk.says("Nothing")
    step = site.tell(story)["steps"][-1]["id"]
    site.answers_with(lambda request: (200, JSON, completion(calls=[call("look", {"city": "city 0"})])))
    quote = fetch(site.serve.dashboard_port, "POST", f"/_pages/steps/{step}/estimate", changes, JSON).json
    assert f"It stops after {most} calls at most" in quote["text"]
    diff = site.replay(step, **changes)
    assert (diff["outcome"], len(site.provider.seen)) == ("inconclusive", most)
    assert diff["open_call"] is None


@pytest.mark.parametrize("path", REQUESTS)
def test_the_request_and_its_curl_are_what_the_other_model_got(site, path):
    site.answers_with(model)
    replay = site.replay(site.serve.post(path, REQUESTS[path]).step, model="keyed/other")["b_id"]
    step = site.api(f"runs/{replay}")["steps"][0]["id"]
    assert site.api(f"steps/{step}/sent") == site.provider.seen[1].json
    curl = site.get(f"/_pages/steps/{step}/curl").text
    assert "/keyed/chat/completions" in curl
    assert '"model":"other"' in curl


def test_the_edits_of_a_replay_outlast_a_restart(site, steps):
    site.answers_with(booker)
    replay = site.replay(steps[4], system="Be brief.", model="keyed/other")["b_id"]
    site.serve.stop()
    site.start()
    request = site.get(f"/_pages/replays/{replay}").json["request"]
    assert (request["system"], request["model"]) == ("Be brief.", "keyed/other")


def test_a_replay_of_a_wrong_answer_is_not_checked_until_it_is_scored(site):
    (story := Story("wrong")).talk().says("Hi")
    story.score(False)
    site.answers_with(says("Hi"))
    replay = site.replay(site.tell(story)["steps"][0]["id"])["b"]
    again = site.replay(site.api(f"runs/{replay['id']}")["steps"][0]["id"])["b_id"]
    for path in (f"/runs/{replay['id']}", f"/runs/{again}", "/runs/wrong", f"/diff?b={again}"):
        page = site.get(path).text
        assert "status unchecked" in page
        assert "status clean" not in page
    site.ask(f"runs/{again}/scores", {"ok": True})
    assert "status unchecked" not in site.get(f"/runs/{again}").text
