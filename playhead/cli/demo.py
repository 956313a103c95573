"""`playhead demo`."""

import os
import shlex
from typing import TYPE_CHECKING

from playhead.cli.options import ListenFlags
from playhead.render.terminal import out

if TYPE_CHECKING:
    from playhead.cli.server import Addresses


def demo(listen: ListenFlags) -> None:
    """Start Playhead with runs to look at. It needs no key, and has a home of its own."""
    import threading
    import tomllib

    import msgspec

    from playhead.cli.options import write_file
    from playhead.cli.server import Listening, Reloader, serve_until_stopped
    from playhead.config.home import Home
    from playhead.demo.jobs import EXPERIMENT, ROUNDS, demo_home, empty, run_experiment, run_jobs, settings_text
    from playhead.demo.provider import scripted_provider
    from playhead.schemas.settings import Config

    listening = Listening.of(listen)
    home, stopping = demo_home(Home.find(os.environ)), threading.Event()
    filled, measured = home.path / "demo-filled", home.path / "demo-measured"
    measuring = threading.Lock()
    if not filled.exists():
        empty(home)
        measured.unlink(missing_ok=True)

    def fill(at: "Addresses") -> None:
        if not filled.exists():
            out(f"Running {sum(map(len, ROUNDS))} tasks against a scripted provider…")
            run_jobs(home, at.proxy, provider_url, stopping)
        if not stopping.is_set():
            filled.touch()
            out(_banner(at, str(home.path), shlex.join(EXPERIMENT), is_measuring=not measured.exists()))
        with measuring:
            if not (stopping.is_set() or measured.exists()) and run_experiment(home, stopping):
                measured.touch()

    def ready(at: "Addresses") -> None:
        write_file(home.config, settings.encode())
        threading.Thread(target=fill, args=(at,), daemon=True).start()

    with scripted_provider() as provider_url:
        settings = settings_text(provider_url)
        fixed = Reloader((), lambda: msgspec.convert(tomllib.loads(settings), Config))
        serve_until_stopped(home, fixed, listening, ready, stopping, is_demo=True)
        measuring.acquire()  # the experiment's last trials still need the provider


def _banner(at: "Addresses", data: str, experiment: str, is_measuring: bool) -> str:
    state = "fills in over the next minutes" if is_measuring else "has its result"
    return f"""
The demo is ready. See its runs at {at.dashboard}
A simulated experiment {state} at {at.dashboard}/experiments

Or in another terminal:
  export PLAYHEAD_HOME={shlex.quote(data)}
  playhead runs --status failed
  playhead stats
  playhead versions
  playhead runs --attention
  playhead experiment {experiment} --dry-run

Every upstream here is the scripted provider. For your own agent, stop this with Ctrl-C and run `playhead serve`."""
