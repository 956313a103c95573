"""What the requests for proofs, fixes and comparisons share: their checks, their edits and their quotes."""

import math
import re
from typing import Annotated

from msgspec import Meta
from msgspec.structs import replace

from playhead.analysis.formatting import format_cost, format_list
from playhead.config.validate import suggest_name
from playhead.dashboard.jobs import CostQuote
from playhead.replay.engine.costs import CostEstimate
from playhead.replay.options import ReplayOptions
from playhead.schemas.errors import PlayheadError
from playhead.schemas.settings import Config

# A budget must also cover what running calls have reserved, which is far more than they usually cost.
_BUDGET_FACTOR = 3
_LEAST_SUGGESTED_BUDGET = 1.0

ModelName = Annotated[str, Meta(min_length=1, max_length=300)]
Budget = Annotated[float, Meta(gt=0, le=1e9)]


def check_evaluator(name: str, config: Config) -> None:
    """Raise PlayheadError unless the settings have an evaluator of this name."""
    if name not in config.evaluators:
        suggestion = suggest_name(name, list(config.evaluators), "evaluators")
        raise PlayheadError(f"the settings have no evaluator '{name}'. {suggestion}")


def with_system_edit(options: ReplayOptions, recorded: str, edited: str | None) -> ReplayOptions:
    """Add the edit of a system prompt to some options, as a replacement of the changed sentences if possible."""
    if edited is None or edited == recorded:
        return options
    if replacement := find_replacement(recorded, edited):
        return replace(options, replacements=(replacement,))
    return replace(options, system=edited)


def find_replacement(old: str, new: str) -> tuple[str, str] | None:
    """Return the sentences in which two prompts differ, as they were and as they are.

    Replacing only those keeps what else is special to a similar run's prompt, such as its date. Returns None if they
    are not in one paragraph, since a prompt's paragraphs may be separate parts of the request, or if they occur twice.
    """
    same_start = _count_same_start(old, new)
    same_end = _count_same_start(old[same_start:][::-1], new[same_start:][::-1])
    boundaries = [match.end() for match in re.finditer(r"[.!?]\s+|\n+", old)]
    start = max((place for place in boundaries if place < same_start), default=0)
    end = min((place for place in boundaries if place > len(old) - same_end), default=len(old))
    end = max(len(old[:end].rstrip()), len(old) - same_end)

    sentences = old[start:end]
    if not sentences.strip() or "\n\n" in sentences or old.count(sentences) > 1:
        return None
    return sentences, new[start : end + len(new) - len(old)]


def _count_same_start(first: str, second: str) -> int:
    differences = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


def build_quote(
    estimate: CostEstimate, sentences: list[str], warnings: list[str], already_spent: float = 0.0
) -> CostQuote:
    """Describe an estimate for a form, and suggest a budget that covers it."""
    budget = None
    if estimate.cost_usd is None:
        sentences = [*sentences, f"No price is known for {format_list(estimate.unpriced)}, so no budget can hold."]
    else:
        budget = max(_LEAST_SUGGESTED_BUDGET, math.ceil(already_spent + _BUDGET_FACTOR * estimate.cost_usd))
    amount = format_cost(estimate.cost_usd)
    return CostQuote(amount=amount, text=" ".join(sentences), budget=budget, warnings=tuple(warnings))
