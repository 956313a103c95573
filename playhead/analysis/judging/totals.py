"""A run's tokens and cost, summed as its calls end. A total is known only if each of its terms is."""

from collections import Counter

from playhead.schemas.runs import KnownTotals, Step, Usage

_DETAILS = ("cached_tokens", "cache_write_tokens", "reasoning_tokens")


class Totals:
    def __init__(self) -> None:
        self.models: dict[str, None] = {}
        self._calls = 0
        self._known: Counter[str] = Counter()
        self._tokens: Counter[str] = Counter()
        self._cost = 0.0

    def add(self, step: Step) -> None:
        if not step.is_billed:
            return
        self._calls += 1
        self.models |= {step.model: None} if step.model else {}
        counts = {name: getattr(step.usage, name) for name in Usage.__struct_fields__}
        if step.api == "openai-embeddings":
            counts["output_tokens"] = 0
        known = {name: number for name, number in counts.items() if number is not None}
        self._tokens.update(known)
        self._known.update([*known, *["cost"] * (step.cost_usd is not None)])
        self._cost += step.cost_usd or step.cost_at_least_usd or 0

    @property
    def floor(self) -> KnownTotals:
        return KnownTotals(self._tokens["input_tokens"], self._tokens["output_tokens"], round(self._cost, 12))

    @property
    def usage(self) -> Usage:
        known = (name for name in Usage.__struct_fields__ if self._known[name])
        return Usage(**{name: self._tokens[name] for name in known if name in _DETAILS or self._is_whole(name)})

    @property
    def cost_usd(self) -> float | None:
        return self.floor.cost_usd if self._is_whole("cost") else None

    def _is_whole(self, name: str) -> bool:
        return 0 < self._calls == self._known[name]
