"""Count the calls that this recorder stores, as Prometheus metrics."""

from prometheus_client import CollectorRegistry, Counter, Histogram

from playhead.recorder.observers import StoredBatch
from playhead.schemas.jsontext import replace_surrogates
from playhead.schemas.steps import Step

_COMMON_LABELS = ("upstream", "model")
_MAX_LABEL_PAIRS = 200  # a caller can invent any number of names, and each name becomes a permanent series
_OVERFLOW_LABELS = ("(other)", "(other)")
_BUCKET_SECONDS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 320, 600)


class MetricsObserver:
    """Updates the metrics in `registry` from each stored batch. Replayed calls are not counted."""

    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        self._label_pairs: set[tuple[str, str]] = set()
        self._calls = self._counter("calls", "Calls that have ended.", "kind", "status")
        self._errors = self._counter("errors", "Calls that failed, including errors inside a 200.", "kind", "error")
        self._failed_attempts = self._counter("failed_attempts", "Attempts of routed calls that failed.", "error")
        self._tokens = self._counter("tokens", "Tokens. The input and output types include the other types.", "type")
        self._cost = self._counter("cost_usd", "The cost of the calls whose cost is known.")
        self._unknown = self._counter("unknown_calls", "Successful model calls with unknown tokens or cost.", "figure")
        self._latency = self._histogram("call_seconds", "Time from a request to the end of a model's response.")
        self._first_token = self._histogram("first_token_seconds", "Time from a request to a stream's first token.")

    def observe(self, stored: StoredBatch) -> None:
        for call in stored.calls:
            if not call.reading.step.replayed:
                self._count_call(call.reading.step)

    def _count_call(self, step: Step) -> None:
        labels = self._get_labels(step.upstream, step.model)
        self._calls.labels(*labels, step.kind, step.status or "none").inc()
        if step.error:
            self._errors.labels(*labels, step.kind, step.error.kind).inc()
        if step.route and step.route.rule:
            self._count_failed_attempts(step)
        if step.kind == "model" or step.is_billed:
            self._count_usage(step, labels)
            if not step.error:
                self._count_success(step, labels)

    def _count_failed_attempts(self, step: Step) -> None:
        for attempt in step.attempts:
            if attempt.error:
                labels = self._get_labels(attempt.upstream, attempt.model)
                self._failed_attempts.labels(*labels, attempt.error.kind).inc()

    def _count_usage(self, step: Step, labels: tuple[str, str]) -> None:
        # A counter cannot go down, so a negative figure from a provider counts as 0.
        for field in step.usage.__struct_fields__:
            tokens = getattr(step.usage, field)
            if tokens is not None:
                self._tokens.labels(*labels, field.removesuffix("_tokens")).inc(max(tokens, 0))
        if step.cost_usd is not None:
            self._cost.labels(*labels).inc(max(step.cost_usd, 0))

    def _count_success(self, step: Step, labels: tuple[str, str]) -> None:
        for figure, value in (("tokens", step.usage.input_tokens), ("cost", step.cost_usd)):
            series = self._unknown.labels(*labels, figure)  # this creates the series, so that it is exported as 0
            if value is None:
                series.inc()
        if step.latency_ms is not None:
            self._latency.labels(*labels).observe(step.latency_ms / 1000)
        if step.streamed and step.first_token_ms is not None:
            self._first_token.labels(*labels).observe(step.first_token_ms / 1000)

    def _get_labels(self, upstream: str | None, model: str | None) -> tuple[str, str]:
        """Return the values of the common labels, or placeholders for a new pair once there are too many."""
        pair = (upstream or "", replace_surrogates(model or ""))
        if pair not in self._label_pairs and len(self._label_pairs) >= _MAX_LABEL_PAIRS:
            return _OVERFLOW_LABELS
        self._label_pairs.add(pair)
        return pair

    def _counter(self, name: str, description: str, *labels: str) -> Counter:
        return Counter(f"playhead_{name}", description, (*_COMMON_LABELS, *labels), registry=self.registry)

    def _histogram(self, name: str, description: str) -> Histogram:
        return Histogram(
            f"playhead_{name}", description, _COMMON_LABELS, registry=self.registry, buckets=_BUCKET_SECONDS
        )
