"""Finds how a failed run's calls differ from those of passing runs.

The order of calls does not count, and a call that failed has changed nothing. Whatever one passing run did is not
wrong, and an argument on which no two passing runs agree is no evidence.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from playhead.analysis.why.arguments import Argument, ComparableCall, RunTokens, Strictness, make_comparable
from playhead.analysis.why.calls import MadeCall, ObservedRun
from playhead.analysis.why.effects import Effect

_MAX_COUNTERPARTS = 20  # that are tried for one call, so that long runs take linear time
_MAX_DIFFERENCES = 10

_CallKey = tuple[str, frozenset[tuple[str, str]]]


class WrongArgument(NamedTuple):
    """A call that the passing runs made too, but with another value for one argument."""

    call: MadeCall
    path: str
    sent: Argument | None  # None if the call lacks it
    expected: Argument | None  # what most passing runs sent
    runs: tuple[str, ...]  # the passing runs that sent that


class ExtraCall(NamedTuple):
    """A call for which no passing run has a counterpart."""

    call: MadeCall
    repeats: MadeCall | None  # the same call, earlier in the run
    is_new_tool: bool  # whether no passing run used the tool at all


class MissingCall(NamedTuple):
    """A call that every passing run made, and that the failed run did not make with success."""

    call: MadeCall  # of a passing run
    made: int  # how many of the failed run's calls to the tool worked
    expected: int  # the fewest that worked in a passing run
    attempt: MadeCall | None  # the failed run's last try, which ended in an error
    was_attempt_right: bool  # whether that try had the arguments of a passing run


Difference = WrongArgument | ExtraCall | MissingCall


class _Pair(NamedTuple):
    """The calls of the failed run and of one passing run, masked for each other."""

    run: str
    failed: list[ComparableCall]
    passing: list[ComparableCall]  # only those that worked


class CallComparison:
    """Compares the calls of a failed run with those of one or more passing runs."""

    def __init__(
        self, failed: ObservedRun, passing: Sequence[ObservedRun], effects: Mapping[str, Effect], strictness: Strictness
    ) -> None:
        self._calls = failed.calls
        self._effects = effects
        self._pairs = []
        failed_tokens = RunTokens(failed)
        for observed in passing:
            tokens = RunTokens(observed)
            own_calls = make_comparable(failed, failed_tokens, tokens, effects, strictness)
            its_calls = make_comparable(observed, tokens, failed_tokens, effects, strictness)
            self._pairs.append(_Pair(observed.run.id, own_calls, [c for c in its_calls if not c.call.has_failed]))
        self._varying = self._find_varying_arguments()

        self._unmatched = {position for position, call in enumerate(failed.calls) if not call.has_failed}
        self._left_over = [self._match(pair) for pair in self._pairs]

    def find_differences(self, effect: Effect) -> list[Difference]:
        """List the differences among the calls with this effect: the wrong calls in order, then the missing ones."""
        positions = [p for p in sorted(self._unmatched) if self._effects[self._calls[p].name] is effect]
        differences: list[Difference] = []
        for position in positions[:_MAX_DIFFERENCES]:
            differences.append(self._find_wrong_argument(position) or self._describe_extra_call(position))
        return [*differences, *self._find_missing_calls(effect)]

    def _find_varying_arguments(self) -> set[tuple[str, str]]:
        """Return the tool and the path of each argument on which no two passing runs agree."""
        paths = defaultdict[str, set[str]](set)
        runs_by_tool = Counter[str]()
        runs_by_value = Counter[tuple[str, str, str]]()
        for pair in self._pairs:
            runs_by_tool.update({comparable.call.name for comparable in pair.passing})
            values = set()
            for call, arguments in pair.passing:
                paths[call.name].update(arguments)
                values |= {(call.name, path, argument.key) for path, argument in arguments.items()}
            runs_by_value.update(values)
        agreed = {(tool, path) for (tool, path, _), count in runs_by_value.items() if count > 1}
        return {(tool, path) for tool in paths for path in paths[tool] if runs_by_tool[tool] > 1} - agreed

    def _key(self, comparable: ComparableCall) -> _CallKey:
        tool = comparable.call.name
        arguments = comparable.arguments.items()
        return tool, frozenset((path, value.key) for path, value in arguments if (tool, path) not in self._varying)

    def _match(self, pair: _Pair) -> dict[str, list[ComparableCall]]:
        """Strike out the calls that both runs made. Return what is left of the passing run's calls, by tool."""
        waiting = defaultdict[_CallKey, deque[ComparableCall]](deque)
        for comparable in pair.passing:
            waiting[self._key(comparable)].append(comparable)
        for position, comparable in enumerate(pair.failed):
            equals = waiting.get(self._key(comparable))
            if equals and not comparable.call.has_failed:
                equals.popleft()
                self._unmatched.discard(position)
        left_over = defaultdict[str, list[ComparableCall]](list)
        for (tool, _), calls in waiting.items():
            left_over[tool] += calls
        return left_over

    def _find_wrong_argument(self, position: int) -> WrongArgument | None:
        """Find the argument in which a call differs from its nearest counterpart in the most passing runs."""
        call = self._calls[position]
        expectations = defaultdict[str, dict[str, Argument | None]](dict)  # by path and passing run
        for pair, left_over in zip(self._pairs, self._left_over, strict=True):
            own = pair.failed[position]
            counterparts = left_over[call.name][:_MAX_COUNTERPARTS]
            if not counterparts:
                continue
            nearest = min(counterparts, key=lambda other: len(self._key(own)[1] ^ self._key(other)[1]))
            for path in self._list_differing_paths(own, nearest):
                expectations[path][pair.run] = nearest.arguments.get(path)
        if not expectations:
            return None

        path = max(expectations, key=lambda path: len(expectations[path]))
        runs_by_value = defaultdict[str, list[str]](list)
        for run, argument in expectations[path].items():
            runs_by_value[argument.key if argument else ""].append(run)
        runs = max(runs_by_value.values(), key=len)
        sent = self._pairs[0].failed[position].arguments.get(path)
        return WrongArgument(call, path, sent, expectations[path][runs[0]], tuple(runs))

    def _list_differing_paths(self, own: ComparableCall, other: ComparableCall) -> list[str]:
        differing = {path for path, _ in self._key(own)[1] ^ self._key(other)[1]}
        return [path for path in own.arguments | other.arguments if path in differing]

    def _describe_extra_call(self, position: int) -> ExtraCall:
        call = self._calls[position]
        own_calls = self._pairs[0].failed
        key = self._key(own_calls[position])
        earlier = (other.call for other in own_calls[:position] if self._key(other) == key)
        repeats = next((other for other in earlier if not other.has_failed), None)
        is_known = any(other.call.name == call.name for pair in self._pairs for other in pair.passing)
        return ExtraCall(call, repeats, is_new_tool=not is_known)

    def _find_missing_calls(self, effect: Effect) -> Iterator[MissingCall]:
        made = Counter(call.name for call in self._calls if not call.has_failed)
        counts = [Counter(comparable.call.name for comparable in pair.passing) for pair in self._pairs]
        last_errors = {call.name: position for position, call in enumerate(self._calls) if call.has_failed}
        for tool in counts[0]:
            expected = min(count[tool] for count in counts)
            if self._effects[tool] is not effect or made[tool] >= expected:
                continue
            example = self._left_over[0][tool][0].call
            position = last_errors.get(tool)
            if position is None or self._was_made_later(position):
                yield MissingCall(example, made[tool], expected, attempt=None, was_attempt_right=False)
            else:
                yield MissingCall(example, made[tool], expected, self._calls[position], self._is_expected(position))

    def _was_made_later(self, position: int) -> bool:
        """Whether the run got past a failed call by calling its tool again."""
        name = self._calls[position].name
        return any(call.name == name for call in self._calls[position + 1 :]) and not self._is_expected(position)

    def _is_expected(self, position: int) -> bool:
        """Whether a passing run made this call, beyond the calls that worked in the failed run."""
        for pair, left_over in zip(self._pairs, self._left_over, strict=True):
            own = pair.failed[position]
            if self._key(own) in map(self._key, left_over[own.call.name]):
                return True
        return False
