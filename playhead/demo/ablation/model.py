"""The scripted model of the price desk. It can add up what it is shown, and slips as often as is planted here.

The planner helps with long sums only, reflection spoils more than it mends, memory holds the vouchers, the router saves
money, and the reranker does nothing.
"""

import random
import re
from collections.abc import Callable

_SLIPS, _SLIPS_IN_LONG_SUMS_WITH_NO_PLAN = 0.04, 0.55
_SLIPS_BY_WORDING = 0.02  # any change to a prompt changes a few answers
_SPOILS, _MENDS = 0.14, 0.25


def _stays(prompt: str) -> list[tuple[str, str]]:
    return re.findall(r"(\d+) (?:nights? )?at the (\w+)", prompt.partition("\n")[0])


def _price(prompt: str) -> int:
    rates = dict(re.findall(r"A night at the (\w+) costs (\d+)", prompt))
    voucher = sum(map(int, re.findall(r"has a voucher for (\d+)", prompt)))
    return sum(int(nights) * int(rates.get(hotel, 100)) for nights, hotel in _stays(prompt)) - voucher


def _happens(chance: float, *causes: object) -> bool:
    return random.Random(repr(causes)).random() < chance


def _answer(prompt: str, seed: object) -> str:
    is_lost = len(_stays(prompt)) > 1 and "Step 1" not in prompt
    slips = _happens(_SLIPS_IN_LONG_SUMS_WITH_NO_PLAN if is_lost else _SLIPS, "sum", seed, prompt.partition("\n")[0])
    return str(_price(prompt) + 20 * (slips or _happens(_SLIPS_BY_WORDING, seed, prompt)))


def _reflect(prompt: str, seed: object) -> str:
    draft, price, question = prompt.rpartition("Draft: ")[2], _price(prompt), prompt.partition("\n")[0]
    if draft == str(price):
        return str(price - 10 * _happens(_SPOILS, "doubt", seed, question))
    return str(price) if _happens(_MENDS, "doubt", seed, question) else draft


def _plan(prompt: str, seed: object) -> str:
    steps = [f"Multiply the rate of the {hotel} by {nights}." for nights, hotel in _stays(prompt)]
    return "\n".join(f"Step {n}: {step}" for n, step in enumerate([*steps, "Add up, and take off any voucher."], 1))


def _rerank(prompt: str, seed: object) -> str:
    question, _, passages = prompt.partition("\n\n")
    places = {hotel: place for place, (_, hotel) in enumerate(_stays(question))}
    return "\n".join(
        sorted(passages.splitlines(), key=lambda line: min((places.get(word, 9) for word in line.split()), default=9))
    )


# By the start of the system prompt.
PARTS: dict[str, Callable[[str, object], str]] = {
    "Rate the question as": lambda prompt, seed: (
        "involved" if "uest" in prompt or len(_stays(prompt)) > 1 else "simple"
    ),
    "Order these passages": _rerank,
    "List the steps": _plan,
    "Work out the price": _answer,
    "Look for a mistake": _reflect,
}
