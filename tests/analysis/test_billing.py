"""A cost includes everything that the provider bills, or else it is unknown."""

import pytest

from playhead.replay.comparator import sum_figures
from playhead.schemas.settings import Price
from support.builders import CHAT
from support.provider import chunk, completion, question, sse
from support.replies import GEMINI, MESSAGES, RESPONSES, candidate, message, response, streamed_message
from support.stories import Story

ANY_MODEL = {"*": Price(2, 10, cached=0.2, cache_write=2.5)}
GPT_5, OPUS, FLASH = 0.00225, 0.0075, 0.0008  # for 1,000 tokens in and 100 out
IMAGES = {"image_gen": {"input_tokens": 0, "output_tokens": 1000}}
DECLINED = [{"type": "message", "model": "other", "input_tokens": 9}, {"type": "fallback_message", "model": "this"}]
WITH_USAGE = {"usage": {"input_tokens": 500, "output_tokens": 50}}


def run_of(path, reply, prices=None, body=None):
    story = Story(prices=prices or {})
    story.send(body or question(), b"".join(sse(*reply)) if isinstance(reply, tuple) else reply, path=path)
    return story.run()


def usage_and_cost(run):
    return run.usage.input_tokens, run.usage.output_tokens, run.cost_usd and round(run.cost_usd, 8)


def web_action(action):
    return {"type": "web_search_call", "action": {"type": action}}


def audio_tokens(tokens):
    return [{"modality": "AUDIO", "tokenCount": tokens}]


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize(
    ("model", "usage", "expected"),
    [
        ("grok-4", {"total_tokens": 1330, "completion_tokens_details": {"reasoning_tokens": 900}}, (400, 930, 0.0101)),
        ("o3", {"total_tokens": 430, "completion_tokens_details": {"reasoning_tokens": 20}}, (400, 30, 0.0011)),
        ("gemini-2.5-pro", {"total_tokens": 1330}, (400, 930, 0.0101)),
        ("qwen-plus", {"prompt_tokens_details": {"cache_creation_input_tokens": 400}}, (400, 30, 0.0013)),
    ],
)
def test_usage_from_openai_compatible_servers_is_counted(model, usage, expected, streams):
    usage = {"prompt_tokens": 400, "completion_tokens": 30} | usage
    reply = completion("Hi", model=model) | {"usage": usage}
    if streams:
        closing = {"model": model, "choices": [{"finish_reason": "stop"}], "usage": {"prompt_tokens": 0}}
        reply = (chunk(content="Hi") | {"usage": usage}, closing)
    assert usage_and_cost(run_of(CHAT, reply, ANY_MODEL)) == expected


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize(
    ("usage", "expected"),
    [
        ({"input_tokens": 0, "output_tokens": 100}, None),
        ({"input_tokens": 0, "cache_read_input_tokens": 1000}, (1000, 100, 0.003)),
        ({"speed": "fast"}, (1000, 100, 2 * OPUS)),
        ({"iterations": [{"type": "compaction", "input_tokens": 2000, "output_tokens": 200}]}, (3000, 300, 0.0225)),
        (
            {"iterations": [{"type": "advisor_message", "model": "claude-haiku-4-5", "input_tokens": 1000}]},
            (2000, 100, 0.0085),
        ),
        ({"iterations": [{"type": "message", "input_tokens": 500, "output_tokens": 50}] * 2}, (1000, 100, OPUS)),
    ],
)
def test_anthropic_usage_includes_cache_speed_and_iterations(usage, expected, streams):
    reply = streamed_message(message("Hi"), usage) if streams else message("Hi", **usage)
    if expected is None:  # a closing 0 does not replace the opening's count
        expected = (1000, 100, OPUS) if streams else (0, 100, 0.0025)
    assert usage_and_cost(run_of(MESSAGES, reply)) == expected


@pytest.mark.parametrize(
    ("path", "reply", "cost"),
    [
        (
            RESPONSES,
            response(web_action("search"), web_action("open_page"), web_action("find_in_page"), "Hi"),
            GPT_5 + 0.01,
        ),
        (RESPONSES, response(web_action("search"), "Hi", tool_usage={"web_search": {"num_requests": 2}}), GPT_5 + 0.02),
        ("/images/generations", {"model": "gpt-image-1.5", "usage": {"input_tokens": 0, "output_tokens": 1000}}, 0.032),
        (
            GEMINI,
            candidate(model="gemini-2.5-pro", more={"groundingMetadata": {"webSearchQueries": ["a", "b"]}}),
            0.036125,
        ),
        (RESPONSES, response({"type": "file_search_call"}, "Hi"), GPT_5 + 0.0025),
        (RESPONSES, response({"type": "image_generation_call"}, tool_usage=IMAGES), GPT_5 + 0.04),
        (RESPONSES, response("Hi", usage={"input_tokens": 1, "output_tokens": 1, "cost_in_usd_ticks": 5e7}), 0.005),
        (GEMINI, candidate({"text": "Hi"}, more={"groundingMetadata": {"webSearchQueries": ["a", ""]}}), FLASH + 0.014),
        (
            GEMINI,
            candidate({"text": "Hi"}, promptTokensDetails=audio_tokens(800), cachedContentTokenCount=200),
            0.00111,
        ),
        (
            GEMINI,
            candidate(
                {"text": "Hi"},
                promptTokensDetails=audio_tokens(800),
                cachedContentTokenCount=600,
                cacheTokensDetails=audio_tokens(600),
            ),
            0.00066,
        ),
    ],
)
def test_tools_and_media_are_priced(path, reply, cost):
    assert run_of(path, reply).cost_usd == pytest.approx(cost)


@pytest.mark.parametrize("usage", [{"serviceTier": "flex"}, {"trafficType": "ON_DEMAND_FLEX"}])
def test_geminis_flex_tier_costs_half(usage):
    model = "gemini-3.8-flash-lite-tts"
    usual = run_of(GEMINI, candidate({"text": "Hi"}, model=model))
    flex = run_of(GEMINI, candidate({"text": "Hi"}, model=model, **usage))
    assert flex.cost_usd == pytest.approx(usual.cost_usd / 2)


@pytest.mark.parametrize(
    ("path", "reply", "floor", "named"),
    [
        (RESPONSES, response({"type": "code_interpreter_call"}, "Hi"), GPT_5, "container"),
        (RESPONSES, response({"type": "image_generation_call"}), GPT_5, "images"),
        (RESPONSES, response("Hi", service_tier="turbo"), GPT_5, "turbo"),
        (GEMINI, candidate({"text": "Hi"}, trafficType="ON_DEMAND_OFFPEAK"), 0, "offpeak"),
        (MESSAGES, message("Hi", iterations=DECLINED), OPUS, "declined"),
    ],
)
def test_a_part_with_no_price_makes_the_cost_a_lower_bound(path, reply, floor, named):
    run = run_of(path, reply)
    assert run.cost_usd is None
    assert run.at_least.cost_usd == pytest.approx(floor)
    assert named in run.hints[0]


@pytest.mark.parametrize(
    ("path", "body", "reply", "expected"),
    [
        ("/responses/compact", {"model": "gpt-5"}, WITH_USAGE, (1500, 150, 0.0045)),
        (
            "/images/edits",
            b'--x\r\nContent-Disposition: form-data; name="model"\r\n\r\ngpt-image-1\r\n',
            WITH_USAGE,
            (1500, 150, 0.0045),
        ),
        ("/images/generations", {"prompt": "A heron"}, {"data": []}, (None, None, None)),
        ("/audio/speech", {"model": "tts-1"}, b"ID3", (None, None, None)),
        ("/model/amazon.nova-pro-v1/invoke", {}, {"usage": {"inputTokens": 5}}, (None, None, None)),
        ("/v1/messages/count_tokens", {"model": "claude-opus-5"}, {"input_tokens": 5}, (1000, 100, 0.003)),
        ("/videos", {"prompt": "A heron"}, {"id": "video_1"}, (None, None, None)),
    ],
)
def test_a_billed_call_of_another_api_is_in_the_total_or_makes_it_unknown(path, body, reply, expected):
    story = Story(prices=ANY_MODEL)
    story.send({"input": "Hi"}, response("Hi"), path=RESPONSES)
    story.send(body, reply, path=path)
    run = story.run()
    assert usage_and_cost(run) == expected
    assert run.steps[1].kind == "http"
    assert sum_figures(run.steps).input_tokens == expected[0]


@pytest.mark.parametrize(("reply", "input_tokens"), [({"price": 3}, 1000), (WITH_USAGE, 1500)])
@pytest.mark.parametrize("path", ["/threads/t1/runs", "/quotes/generate", "/v1/models/mnist:predict"])
def test_a_call_to_another_service_is_billed_only_if_it_reports_a_usage(path, reply, input_tokens):
    story = Story(prices=ANY_MODEL)
    story.send({"input": "Hi"}, response("Hi"), path=RESPONSES)
    story.http(path, reply, {"model": "Corolla"}, "POST")
    assert story.run().usage.input_tokens == input_tokens


def test_a_configured_price_may_name_the_fee_for_a_search():
    run = run_of(RESPONSES, response(web_action("search"), "Hi", model="mine"), {"mine": Price(2, 10, search=0.02)})
    assert run.cost_usd == pytest.approx(0.023)
