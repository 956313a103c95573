"""Counts what this recorder stores, for Prometheus."""

from prometheus_client import CollectorRegistry, Counter, Histogram

from playhead.recorder.observers import StoredBatch
from playhead.schemas.jsontext import replace_surrogates
from playhead.schemas.runs import Step

_MOST_NAMES = 200  # a caller can make up any number, and each is a series for good
_SECONDS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 320, 600)
_BY = ("upstream", "model")


class MetricsObserver:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        self._names: set[tuple[str, str]] = set()
        self._calls = self._counter("calls", "Calls that have ended.", "kind", "status")
        self._errors = self._counter("errors", "Calls that failed, also inside a 200.", "kind", "error")
        self._attempts = self._counter("failed_attempts", "Attempts of routed calls that failed.", "error")
        self._tokens = self._counter("tokens", "Tokens. The input and the output hold the other types.", "type")
        self._cost = self._counter("cost_usd", "The cost of the calls whose cost is known.")
        self._unknown = self._counter("unknown_calls", "Answered model calls of which a figure is unknown.", "figure")
        self._latency = self._histogram("call_seconds", "From the request to the end of a model's answer.")
        self._first = self._histogram("first_token_seconds", "From the request to a streamed answer's first token.")

    def observe(self, stored: StoredBatch) -> None:
        for step in (call.reading.step for call in stored.calls if not call.reading.step.replayed):
            by = self._bounded(step.upstream, step.model)
            self._calls.labels(*by, step.kind, step.status or "none").inc()
            if step.error:
                self._errors.labels(*by, step.kind, step.error.kind).inc()
            for attempt in step.attempts if step.route and step.route.rule else ():
                if attempt.error:
                    self._attempts.labels(*self._bounded(attempt.upstream, attempt.model), attempt.error.kind).inc()
            if step.kind == "model" or step.is_billed:
                self._count_model_call(step, by)

    def _count_model_call(self, step: Step, by: tuple[str, str]) -> None:
        usage = step.usage
        for name in usage.__struct_fields__:
            if (tokens := getattr(usage, name)) is not None:
                self._tokens.labels(*by, name.removesuffix("_tokens")).inc(max(tokens, 0))
        if step.cost_usd is not None:
            self._cost.labels(*by).inc(max(step.cost_usd, 0))
        if step.error:
            return
        for figure, value in (("tokens", usage.input_tokens), ("cost", step.cost_usd)):
            self._unknown.labels(*by, figure).inc(value is None)
        if step.latency_ms is not None:
            self._latency.labels(*by).observe(step.latency_ms / 1000)
        if step.streamed and step.first_token_ms is not None:
            self._first.labels(*by).observe(step.first_token_ms / 1000)

    def _bounded(self, upstream: str | None, model: str | None) -> tuple[str, str]:
        name = upstream or "", replace_surrogates(model or "")
        if len(self._names) < _MOST_NAMES:
            self._names.add(name)
        return name if name in self._names else ("(other)", "(other)")

    def _counter(self, name: str, about: str, *labels: str) -> Counter:
        return Counter(f"playhead_{name}", about, (*_BY, *labels), registry=self.registry)

    def _histogram(self, name: str, about: str) -> Histogram:
        return Histogram(f"playhead_{name}", about, _BY, registry=self.registry, buckets=_SECONDS)
