"""`playhead.tool` and `playhead.labels` with no real proxy. tests/proxy/test_hooks.py tests them against one."""

import asyncio
import inspect
import socket
import subprocess
import sys
import threading

import pytest

import playhead


def book(city: str, nights: int = 1, **more) -> dict:
    """Book a room."""
    return {"city": city, "nights": nights}


async def book_later(city: str) -> str:
    await asyncio.sleep(0)
    raise ConnectionError(f"no rooms in {city}")


def test_a_hook_keeps_the_signature_and_does_nothing_outside_playhead():
    for function in (book, book_later):
        hooked = playhead.tool(function)
        assert inspect.signature(hooked) == inspect.signature(function)
        assert hooked.__name__ == function.__name__
        assert hooked.__doc__ == function.__doc__
        assert inspect.iscoroutinefunction(hooked) == inspect.iscoroutinefunction(function)
    assert playhead.tool(book)("Rome") == {"city": "Rome", "nights": 1}


def test_a_hook_outside_playhead_imports_nothing_heavy():
    code = "import sys, playhead; playhead.tool(len)([]); playhead.labels(run=1); print(*sys.modules)"
    imported = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert set(imported).isdisjoint({"msgspec", "asyncio", "http.client", "json", "logging", "pydantic"})


def test_a_proxy_that_hangs_is_waited_for_once(monkeypatch):
    monkeypatch.setattr("playhead.client.reporter._TIMEOUT_SECONDS", 0.05)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("PLAYHEAD_URL", f"http://127.0.0.1:{silent.getsockname()[1]}/r/hangs")
        assert [playhead.tool(len)("Rome") for _ in range(3)] == [4] * 3
        silent.accept()[0].close()
        silent.setblocking(False)
        with pytest.raises(BlockingIOError):
            silent.accept()


@pytest.mark.parametrize(
    ("use", "expected_text"),
    [
        (lambda: playhead.tool("search"), "give a name as name="),
        (lambda: playhead.tool(lambda: (yield)), "cannot record the generator"),
        (lambda: playhead.tool(book_later, ignore=["town"]), "no parameter 'town'"),
    ],
)
def test_a_wrong_use_of_the_decorator_raises_at_once(use, expected_text):
    with pytest.raises(TypeError, match=expected_text):
        use()


def test_labels_are_the_documented_headers():
    assert playhead.labels() == {}
    assert playhead.labels(run=7, tags={"a": 1, "b": "x"}) == {"x-playhead-run": "7", "x-playhead-tags": "a=1,b=x"}
    with pytest.raises(ValueError, match="other than 'last'"):
        playhead.labels(run="last")


def test_an_async_hook_lets_its_loop_go_on_while_the_proxy_is_slow(upstream, monkeypatch):
    turns = threading.Semaphore(0)

    def when_the_loop_has_turned(request):
        while turns.acquire(blocking=False):
            pass
        answered.append(turns.acquire(timeout=3))
        return (202, {"x-playhead-step": "1"}, {}) if request.path.endswith("/tools") else (204, {}, b"")

    async def look_up():
        return "sunny"

    async def main():
        task = asyncio.create_task(playhead.tool(look_up)())
        while not task.done():
            await asyncio.sleep(0.001)
            turns.release()
        return task.result()

    answered = []
    monkeypatch.setenv("PLAYHEAD_URL", upstream(when_the_loop_has_turned).url)
    assert asyncio.run(main()) == "sunny"
    assert answered == [True, True]
