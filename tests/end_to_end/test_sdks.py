"""The real SDKs, over real sockets, through `serve` into embedded ClickHouse."""

import anthropic
import openai
import pytest
from google import genai

from support.processes import KEY
from support.provider import ANSWER, ARGUMENTS, question
from support.sdk_agent import AGENTS, TASK

# The list prices of each agent's model, for 100 tokens in and 10 out.
COSTS = {"openai-chat": 21e-6, "openai-responses": 21e-6, "anthropic": 150e-6, "gemini": 55e-6}


@pytest.mark.parametrize("stream", [False, True], ids=["plain", "streamed"])
@pytest.mark.parametrize("api", AGENTS)
def test_an_unlabelled_tool_loop_is_one_run_with_every_figure(served, api, stream):
    base_url = f"http://127.0.0.1:{served.port}/{api.partition('-')[0]}"
    assert AGENTS[api](stream, base_url=base_url, api_key=KEY) == ANSWER

    run = served.api("runs/last")
    asking, tool, answering = run["steps"]
    assert (tool["tool"]["arguments"], tool["parent"]) == (ARGUMENTS, asking["id"])
    assert "24" in tool["tool"]["result"]
    assert served.api(f"steps/{tool['id']}") == tool
    assert (run["title"], run["status"], run["usage"]["input_tokens"]) == (TASK, "clean", 200)
    assert [(call["name"], call["arguments"]) for call in asking["tool_calls"]] == [("get_weather", ARGUMENTS)]
    assert (answering["text"], answering["parent"]) == (ANSWER, asking["id"])
    assert answering["linked_by"] == ("state" if api == "openai-responses" else "history")
    for step in (asking, answering):
        assert (step["api"], step["streamed"], step["error"]) == (api, stream, None)
        assert (step["usage"]["input_tokens"], step["usage"]["output_tokens"]) == (100, 10)
        assert step["cost_usd"] == pytest.approx(COSTS[api])
        assert 0 < step["first_token_ms"] <= step["latency_ms"]
        assert served.api(f"steps/{step['id']}") == step


def test_embeddings_are_a_model_step(served):
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{served.port}/openai", api_key=KEY)
    raw = client.embeddings.with_raw_response.create(model="text-embedding-3-small", input=["a", "b"])
    assert raw.parse().data[0].embedding == [0.5, 0.25]
    step = served.api(f"steps/{raw.headers['x-playhead-step']}")
    assert (step["api"], step["usage"]["input_tokens"]) == ("openai-embeddings", 100)
    assert step["cost_usd"] == pytest.approx(100 * 0.02 / 1e6)


def test_each_sdk_shows_playheads_own_error(served):
    down = f"http://127.0.0.1:{served.port}/deepseek"
    expected = "playhead: the upstream .*deepseek.* could not be reached"
    with pytest.raises(openai.InternalServerError, match=expected):
        openai.OpenAI(base_url=down, api_key=KEY, max_retries=0).chat.completions.create(**question())
    with pytest.raises(anthropic.InternalServerError, match=expected):
        anthropic.Anthropic(base_url=down, api_key=KEY, max_retries=0).messages.create(**question(max_tokens=1))
    with genai.Client(api_key=KEY, http_options={"base_url": down}) as client:  # noqa: SIM117
        with pytest.raises(genai.errors.ServerError, match=expected):
            client.models.generate_content(model="m", contents="Hello")
    run = served.api("runs/last")
    assert (run["status"], run["steps"][-1]["status"]) == ("failed", 502)


def test_a_session_header_makes_one_run_of_calls_that_share_no_history(served):
    def run_of(text, session):
        reply = served.post("/openai/chat/completions", question(text), {"X-Claude-Code-Session-Id": session})
        return served.api(f"steps/{reply.step}")["run"]

    assert run_of("Write a title", "one") == run_of("Fix the bug", "one") != run_of("Fix the bug", "two")
