import asyncio
from types import SimpleNamespace

import pytest

from playhead.proxy import access as token_checker
from playhead.proxy.access import Access, TokenChecker, TooManyGuessesError


@pytest.fixture
def attempt(monkeypatch):
    """Gives a token while time stands still, and returns the wait, or None if it was turned away unchecked."""

    async def sleep(seconds):
        waits.append(seconds)

    def give(checker, token, address="10.0.0.1"):
        waits.clear()
        try:
            asyncio.run(checker.accepts(token.encode(), {"client": (address, 1)}))
        except TooManyGuessesError:
            return None
        return sum(waits)

    waits = []
    monkeypatch.setattr(token_checker, "asyncio", SimpleNamespace(sleep=sleep))
    monkeypatch.setattr(token_checker, "time", SimpleNamespace(monotonic=lambda: 100.0))
    return give


def test_guesses_that_come_at_once_queue_up_and_are_then_turned_away(attempt):
    checker = TokenChecker(Access("1234"))
    waits = [attempt(checker, f"{n:04}") for n in range(23)]
    assert waits == [0] * 10 + [n / 2 for n in range(1, 12)] + [None] * 2
    assert (attempt(checker, "1234"), attempt(checker, "1234", "10.0.0.2")) == (None, 0)


def test_a_client_with_one_stale_token_holds_up_nobody_else(attempt):
    checker = TokenChecker(Access("1234"))
    assert [attempt(checker, "stale") for _ in range(50)][-1] == 0.5
    assert attempt(checker, "1234") == 0


def test_a_token_that_cannot_be_guessed_is_never_locked_out(attempt):
    checker = TokenChecker(Access(token := "7c1f0b9e4d2a6835" * 2))
    assert [attempt(checker, str(n)) for n in range(50)][-1] is None
    assert attempt(checker, token) == 0
