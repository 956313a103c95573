"""The scripted model for the agent in `agent.py`. It adds up the prices that it is shown, with some mistakes.

The rates of those mistakes decide what the experiment finds. The planner helps only with sums of several stays.
Reflection spoils more answers than it fixes. Memory supplies the vouchers, the router saves money, and the reranker
has no effect.
"""

import random
import re
from collections.abc import Callable

_MISTAKE_RATE = 0.04
_MISTAKE_RATE_WITHOUT_PLAN = 0.55  # for a sum of several stays
_WORDING_MISTAKE_RATE = 0.02  # any change to a prompt changes a few answers
_REFLECTION_SPOIL_RATE = 0.14
_REFLECTION_FIX_RATE = 0.25

_UNKNOWN_RATE = 100  # euros a night, for a hotel that the prompt has no passage on
_LAST_RANK = 9


def correct_price(prompt: str) -> int:
    """Work out the price from the rates and the vouchers that the prompt mentions."""
    rates = dict(re.findall(r"A night at the (\w+) costs (\d+)", prompt))
    total = sum(int(nights) * int(rates.get(hotel, _UNKNOWN_RATE)) for nights, hotel in _stays(prompt))
    vouchers = sum(map(int, re.findall(r"has a voucher for (\d+)", prompt)))
    return total - vouchers


def _question(prompt: str) -> str:
    return prompt.partition("\n")[0]


def _stays(prompt: str) -> list[tuple[str, str]]:
    """Return the number of nights and the hotel for each stay in the question."""
    return re.findall(r"(\d+) (?:nights? )?at the (\w+)", _question(prompt))


def _happens(probability: float, *seed: object) -> bool:
    """Return True with the given probability. The same seed always gives the same result."""
    return random.Random(repr(seed)).random() < probability


def _rate_difficulty(prompt: str, seed: object) -> str:
    mentions_guest = "uest" in prompt  # "Guest" or "guest"
    if mentions_guest or len(_stays(prompt)) > 1:
        return "involved"
    return "simple"


def _rerank(prompt: str, seed: object) -> str:
    question, _, passages = prompt.partition("\n\n")
    hotel_ranks = {hotel: rank for rank, (_, hotel) in enumerate(_stays(question))}

    def passage_rank(passage: str) -> int:
        return min((hotel_ranks.get(word, _LAST_RANK) for word in passage.split()), default=_LAST_RANK)

    return "\n".join(sorted(passages.splitlines(), key=passage_rank))


def _plan(prompt: str, seed: object) -> str:
    steps = [f"Multiply the rate of the {hotel} by {nights}." for nights, hotel in _stays(prompt)]
    steps.append("Add up, and take off any voucher.")
    return "\n".join(f"Step {number}: {step}" for number, step in enumerate(steps, start=1))


def _answer(prompt: str, seed: object) -> str:
    lacks_plan = len(_stays(prompt)) > 1 and "Step 1" not in prompt
    mistake_rate = _MISTAKE_RATE_WITHOUT_PLAN if lacks_plan else _MISTAKE_RATE
    price = correct_price(prompt)
    if _happens(mistake_rate, "sum", seed, _question(prompt)) or _happens(_WORDING_MISTAKE_RATE, seed, prompt):
        price += 20
    return str(price)


def _reflect(prompt: str, seed: object) -> str:
    draft = prompt.rpartition("Draft: ")[2]
    price = correct_price(prompt)
    if draft == str(price):
        if _happens(_REFLECTION_SPOIL_RATE, "doubt", seed, _question(prompt)):
            return str(price - 10)
    elif _happens(_REFLECTION_FIX_RATE, "doubt", seed, _question(prompt)):
        return str(price)
    return draft


# Each role, by the start of its system prompt. A role takes the user message and the request's seed.
ROLES: dict[str, Callable[[str, object], str]] = {
    "Rate the question as": _rate_difficulty,
    "Order these passages": _rerank,
    "List the steps": _plan,
    "Work out the price": _answer,
    "Look for a mistake": _reflect,
}
