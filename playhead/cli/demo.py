"""The `playhead demo` command."""

import os
import shlex
import threading
from typing import TYPE_CHECKING

from playhead.cli.options import ListenFlags
from playhead.cli.outputs import write_file
from playhead.render.terminal import print_result

if TYPE_CHECKING:
    from playhead.cli.server import Addresses
    from playhead.config.home import Home


def demo(listen: ListenFlags) -> None:
    """Start Playhead with example runs. Needs no API key.

    This starts `playhead serve`, runs 46 tasks on small agents against a scripted provider, and compares a smaller
    model on them. Evaluators score twelve of them. It then runs a simulated experiment of 1,200 trials, which takes
    about two minutes on two cores. Every upstream is the scripted provider, which stays up and responds to plain Chat
    Completions requests.

    The demo reads none of your settings. Its data is in the folder `demo` inside your Playhead home, which it fills
    only once. Remove that folder to start afresh. To use other commands on the demo's data, set PLAYHEAD_HOME as the
    demo tells you.
    """
    from playhead.cli.server import ListenOptions, SettingsReloader, serve_until_stopped
    from playhead.config.home import Home
    from playhead.demo.jobs import demo_config, find_demo_home
    from playhead.demo.provider import run_scripted_provider

    listening = ListenOptions.from_flags(listen)
    home = find_demo_home(Home.find(os.environ))
    with run_scripted_provider() as provider_url:
        filler = _DemoFiller(home, provider_url)
        filler.clear_unfinished_data()
        settings = SettingsReloader((), lambda: demo_config(provider_url))
        serve_until_stopped(home, settings, listening, filler.start, filler.stopping, is_demo=True)
        filler.wait_for_experiment()  # its last trials still need the provider


class _DemoFiller:
    """Records the demo's runs and its experiment in the background, unless an earlier start finished them."""

    def __init__(self, home: "Home", provider_url: str) -> None:
        self.stopping = threading.Event()
        self._home = home
        self._provider_url = provider_url
        self._runs_marker = home.path / "demo-filled"
        self._experiment_marker = home.path / "demo-measured"
        self._experiment_lock = threading.Lock()

    def clear_unfinished_data(self) -> None:
        from playhead.demo.jobs import clear_demo_data

        if not self._runs_marker.exists():
            clear_demo_data(self._home)
            self._experiment_marker.unlink(missing_ok=True)

    def start(self, addresses: "Addresses") -> None:
        from playhead.demo.jobs import demo_settings_text

        write_file(self._home.config, demo_settings_text(self._provider_url).encode())
        threading.Thread(target=self._fill, args=(addresses,), daemon=True).start()

    def wait_for_experiment(self) -> None:
        self._experiment_lock.acquire()

    def _fill(self, addresses: "Addresses") -> None:
        from playhead.demo.jobs import JOB_COUNT, run_experiment, run_jobs

        if not self._runs_marker.exists():
            print_result(f"Running {JOB_COUNT} tasks against a scripted provider…")
            run_jobs(self._home, addresses.proxy, self._provider_url, self.stopping)
        if self.stopping.is_set():
            return
        self._runs_marker.touch()
        print_result(self._format_banner(addresses.dashboard))

        with self._experiment_lock:
            if self.stopping.is_set() or self._experiment_marker.exists():
                return
            if run_experiment(self._home, self.stopping):
                self._experiment_marker.touch()

    def _format_banner(self, dashboard_url: str) -> str:
        from playhead.demo.jobs import EXPERIMENT_ARGUMENTS

        state = "has its result" if self._experiment_marker.exists() else "will fill in over the next few minutes"
        return f"""
The demo is ready. See its runs at {dashboard_url}
A simulated experiment {state} at {dashboard_url}/experiments

To explore the same data from another terminal:
  export PLAYHEAD_HOME={shlex.quote(str(self._home.path))}
  playhead runs --status failed
  playhead why stay-04
  playhead evaluate
  playhead stats
  playhead versions
  playhead runs --attention
  playhead experiment {shlex.join(EXPERIMENT_ARGUMENTS)} --dry-run

The demo only calls a scripted provider. To record your own agent, press Ctrl-C and run `playhead serve`."""
