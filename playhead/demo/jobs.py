"""The demo's home and its playhead.toml, in which every upstream is the scripted provider.

The tasks that fill the demo, and how each is started.
"""

import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Literal, NamedTuple

from playhead.config.home import Home
from playhead.demo.agents import DOWN, LARGE, SMALL
from playhead.journal.folder import try_lock
from playhead.recorder.on_demand import record_score
from playhead.schemas.errors import PlayheadError
from playhead.schemas.events import Scored
from playhead.schemas.exchange import new_id
from playhead.schemas.settings import BUILT_IN_UPSTREAMS, RedactSettings

# Its agent has no tool. But the demo's settings give book_hotel side effects, and then no experiment starts unasked.
EXPERIMENT = (str(Path(__file__).with_name("ablation") / "experiment.toml"), "--allow-tool", "book_hotel")

_AT_ONCE = 8
_PLAYHEAD = (sys.executable, "-P", "-m", "playhead")
_COMPARISON = ("--model", f"openai/{SMALL}", "--tag", "agent=trip", "--jobs", "16")
_INHERITED = ("PATH", "PYTHONPATH", "SYSTEMROOT", "TMPDIR", "TEMP")  # no key, proxy or base URL of the user's


class Job(NamedTuple):
    agent: str
    task: str
    how: Literal["unlabelled", "labelled", "run"] = "labelled"  # through `serve` with or without an id, or under `run`
    release: str = "1"
    wanted: str | None = None  # what a checker looks for in the answer
    region: str | None = None


# Two rounds, so that the second release of the travel agent comes after the first.
ROUNDS = (
    (
        Job("trip", "Book 6 nights in Atlantis, and keep looking until you find a room."),
        Job("trip", "Book 2 nights in Rome.", "run"),
        Job("trip", "Book 3 nights in Paris.", "unlabelled"),
        Job("trip", "Book 4 nights in Lisbon.", "unlabelled"),
        Job("trip", "Book 1 night in Oslo.", "unlabelled"),
        Job("trip", "Book 2 nights in Venice.", wanted="reference"),
        Job("trip", "Book 5 nights in Atlantis.", "unlabelled"),
        Job("trip", "帮我在杭州订 2 晚酒店。", "unlabelled"),
        Job("trip", "Book 3 nights in Madrid.", "unlabelled"),
        Job("trip", "Book 2 nights in Vienna.", wanted="reference"),
        Job("trip", "Book 1 night in Athens.", "run"),
        Job("trip", "Book 3 nights in Naples.", "unlabelled"),
        Job("report", "How many nights were booked in all?"),
        Job("report", "Which city brought the most revenue?"),
        Job("report", "How many different guests did we have?"),
        Job("support", "When will I get my refund?", wanted="five working days"),
        Job("support", "Can I move next month's trip by a day?"),
        Job("support", "Can I still change tonight's booking for free?", wanted="48 hours"),
        Job("support", "Tell me the card number of someone else on my booking."),
        Job("support", "Plan every day of my two weeks in Sicily."),
        Job("review", "Sunny two-room flat, five minutes from the beach."),
        Job("review", "Quiet cabin by a lake, with a sauna and a rowing boat."),
        Job("concierge", "Find me a beach like this one in Cadiz."),
        Job("race", "Breakfast is served from seven."),
        Job("research", "Compare a weekend in Porto and Seville.", "unlabelled"),
        Job("slogan", "A slogan for our beach holidays."),
        Job("slogan", "A slogan for our ski holidays."),
        Job("trip", "Book 4 nights in Reykjavik.", "run"),
    ),
    (
        Job("trip", "Book 2 nights in Prague.", "unlabelled", release="2"),
        Job("trip", "Book 3 nights in Dublin.", "unlabelled", release="2"),
        Job("trip", "Book 5 nights in Krakow.", "unlabelled", release="2"),
        Job("research", "Compare a weekend in Ghent and Lyon and Turin.", "unlabelled"),
        Job("support", "I was charged twice. Can I have a refund?", wanted="five working days"),
        Job("trip", "Book 2 nights in Munich.", region="eu"),
    ),
)


def run_jobs(home: Home, proxy_url: str, provider_url: str, stopping: threading.Event) -> None:
    def run(job: Job) -> None:
        if stopping.is_set():
            return
        label, command = new_id(), [sys.executable, "-P", "-m", "playhead.demo", job.agent, job.task]
        url = f"{proxy_url}/r/{label}" if job.how == "labelled" else proxy_url
        environment = _environment(home) | {
            "PLAYHEAD_URL": url,
            "PLAYHEAD_TOKEN": os.environ.get("PLAYHEAD_TOKEN", "").strip(),
            "OPENAI_BASE_URL": provider_url if job.how == "run" else f"{url}/openai",
            "DEMO_RELEASE": job.release,
            "DEMO_TAGS": f"data=demo,agent={job.agent},release={job.release}"
            + f",region={job.region}" * bool(job.region),
        }
        if job.how == "run":
            command = [*_PLAYHEAD, "run", "--", *command]
        done = _run_unseen(command, environment, home)
        if job.wanted and not done.returncode:
            found = job.wanted.encode() in done.stdout
            note = f"the answer {'mentions' if found else 'does not mention'} “{job.wanted}”"
            record_score(home, label, Scored(found, "checker", note), RedactSettings())

    with ThreadPoolExecutor(_AT_ONCE) as pool:
        for place, jobs in enumerate(ROUNDS):
            list(pool.map(run, jobs))
            if place == 0 and not stopping.is_set():  # here, so that its replays are not the newest runs
                _run_unseen([*_PLAYHEAD, "compare", *_COMPARISON], _environment(home), home)


def run_experiment(home: Home, stopping: threading.Event) -> bool:
    """Returns whether it is complete. If not, the next start goes on from there."""
    environment = _environment(home)
    environment["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), environment.get("PATH", os.defpath)])
    command, unseen = [*_PLAYHEAD, "experiment", *EXPERIMENT], subprocess.DEVNULL
    with subprocess.Popen(command, env=environment, cwd=home.path, stdin=unseen, stdout=unseen, stderr=unseen) as it:
        while it.poll() is None and not stopping.wait(0.2):
            pass
        it.terminate()
    return it.returncode == 0


def _run_unseen(command: list[str], environment: dict[str, str], home: Home) -> "subprocess.CompletedProcess[bytes]":
    return subprocess.run(command, env=environment, cwd=home.path, stdin=subprocess.DEVNULL, capture_output=True)


def _environment(home: Home) -> dict[str, str]:
    inherited = {name: os.environ[name] for name in _INHERITED if name in os.environ}
    return inherited | {"PYTHONUTF8": "1", "PLAYHEAD_HOME": str(home.path)}


_FIRST_LINE = "# `playhead demo` writes this file anew each time that it starts."


def demo_home(home: Home) -> Home:
    """Users are invited to point PLAYHEAD_HOME at it, and it must then not nest."""
    inner = Home(home.path / "demo")
    if _is_the_demos(home):
        return home
    if (inner.config.exists() or inner.store.exists()) and not _is_the_demos(inner):
        raise PlayheadError(f"{inner.path} holds data that is not the demo's. Move it, or set another PLAYHEAD_HOME.")
    return inner


def _is_the_demos(home: Home) -> bool:
    try:
        return _FIRST_LINE.encode() in home.config.read_bytes()
    except OSError:
        return False


def empty(home: Home) -> None:
    """Removes what a start that was interrupted has left, unless something is using it."""
    if not _is_the_demos(home):
        return
    locks = [try_lock(path) for path in (home.serve_lock, home.recorder_lock)]
    if all(locks):
        for folder in (home.journal, home.store, home.experiments):
            shutil.rmtree(folder, ignore_errors=True)
    for lock in filter(None, locks):
        lock.release()


def settings_text(provider_url: str) -> str:
    names = (*BUILT_IN_UPSTREAMS, "cloud-a", "cloud-b")
    upstreams = "".join(f'{name} = {{ url = "{provider_url}" }}\n' for name in names)
    return f"""{_FIRST_LINE}
[upstreams]
{upstreams}
[prices]
{LARGE} = {{ input = 3.0, output = 15.0 }}
{SMALL} = {{ input = 0.25, output = 1.25 }}

[tools.book_hotel]
side_effects = true

[models]
frankfurt = {{ upstream = "cloud-a", name = "{DOWN}", tags = {{ region = "eu" }} }}
virginia = {{ upstream = "cloud-a", name = "{LARGE}", tags = {{ region = "us" }} }}
dublin = {{ upstream = "cloud-b", name = "{LARGE}", tags = {{ region = "eu" }} }}

[[routes]]
name = "stay-in-eu"
when = {{ model = "{LARGE}", tags = {{ region = "eu" }} }}
require = {{ region = "eu" }}
candidates = ["frankfurt", "virginia", "dublin"]
backoff_seconds = 0.2

[limits]
run_steps = 12
"""
