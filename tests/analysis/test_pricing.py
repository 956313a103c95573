"""Where a call's price comes from, and what is said when there is none."""

import contextlib
import random
from datetime import UTC, datetime

import genai_prices
import genai_prices.data
import pytest

from playhead.analysis.pricing import PriceKey, TokenCounts, listed_cost
from playhead.schemas.settings import Price
from support.builders import exchange, steps_of
from support.provider import chunk, completion, question, sse


def chat_step(model, usage=None, asked=None, prices=None, **more):
    reply = completion("Hi", model=model)
    reply["usage"] |= usage or {}
    return steps_of(exchange(question(model=asked or model), reply, **more), prices=prices)[0]


def test_a_listed_model_is_priced_at_any_host():
    for name in ("gpt-4o-mini-2024-07-18", "openai/gpt-4o-mini"):
        assert chat_step(name).cost_usd == pytest.approx((100 * 0.15 + 10 * 0.60) / 1e6)


def test_an_unlisted_model_has_no_cost_and_a_hint():
    step = chat_step("smollm2", asked="gpt-4o-mini")
    assert step.cost_usd is None
    assert '[prices."smollm2"]' in step.hints[0]


def test_configured_prices_match_patterns_and_override_the_list():
    prices = {"qwen-*": Price(0.4, 1.2, cached=0.1), "gpt-*": Price(0, 0)}
    step = chat_step("Qwen-Plus", {"prompt_tokens_details": {"cached_tokens": 60}}, prices=prices)
    assert step.cost_usd == pytest.approx((40 * 0.4 + 60 * 0.1 + 10 * 1.2) / 1e6)
    assert chat_step("gpt-4o-mini", prices=prices).cost_usd == 0


def test_more_cached_tokens_than_input_are_kept_but_not_paid_twice():
    step = chat_step("gpt-4o-mini", {"prompt_tokens_details": {"cached_tokens": 500}})
    assert step.usage.cached_tokens == 500
    assert step.cost_usd == pytest.approx((100 * 0.075 + 10 * 0.60) / 1e6)


def test_a_bill_in_the_response_is_used_as_the_cost():
    assert chat_step("some/model", {"cost": 0.25, "is_byok": False}).cost_usd == 0.25


def test_thought_tokens_are_priced_as_output():
    usage = {"promptTokenCount": 10, "candidatesTokenCount": 20, "thoughtsTokenCount": 100}
    [step] = steps_of(exchange({}, {"usageMetadata": usage}, path="/v1beta/models/gemini-2.5-flash:generateContent"))
    assert step.cost_usd == pytest.approx((10 * 0.30 + 120 * 2.50) / 1e6)


def test_cache_writes_are_priced_by_their_lifetime():
    usage = {"input_tokens": 10, "output_tokens": 1, "cache_read_input_tokens": 100, "cache_creation_input_tokens": 50}
    usage["cache_creation"] = {"ephemeral_1h_input_tokens": 20}
    reply = {"model": "claude-haiku-4-5", "stop_reason": "end_turn", "usage": usage}
    [step] = steps_of(exchange({}, reply, path="/v1/messages"))
    assert step.cost_usd == pytest.approx((10 * 1 + 100 * 0.1 + 30 * 1.25 + 20 * 2 + 1 * 5) / 1e6)


def test_a_stream_without_usage_is_unknown_with_a_hint():
    [step] = steps_of(exchange(question(), b"".join(sse(chunk("stop", content="Hi"), "[DONE]"))))
    assert step.usage.input_tokens is None
    assert step.usage.output_tokens is None
    assert step.cost_usd is None
    assert "stream_usage = true under [upstreams.openai]" in step.hints[0]


def test_a_missing_count_is_not_blamed_on_the_price_list():
    [step] = steps_of(exchange(question(), completion("Hi") | {"usage": {"prompt_tokens": 5}}))
    assert step.cost_usd is None
    assert step.hints == ()


def test_rates_that_are_multiplied_out_give_what_the_price_list_gives():
    rng = random.Random(1)
    minute = datetime(2026, 10, 1, 12, 30, tzinfo=UTC)
    priced = 0
    for provider in genai_prices.data.providers:
        for model in provider.models:
            try:
                genai_prices.calc_price(genai_prices.Usage(), model.id, provider_api_url=provider.api_pattern)
                seller = {"provider_api_url": provider.api_pattern}
            except LookupError:
                seller = {}
            key = PriceKey(seller.get("provider_api_url", "http://127.0.0.1"), "openai-chat", (model.id,), (), minute)
            for sent in (1, 5000, 128_000, 200_000, 200_001, 272_001, 900_000):
                read = rng.randrange(sent + 1)
                counts = TokenCounts(sent, rng.randrange(9000), read, rng.randrange(sent - read + 1))
                usage = genai_prices.Usage(**counts._asdict())
                with contextlib.suppress(LookupError):
                    listed = genai_prices.calc_price(usage, model.id, genai_request_timestamp=minute, **seller)
                    assert listed_cost(key, counts, {}) == float(listed.total_price), (model.id, counts)
                    priced += 1
    assert priced > 1000
