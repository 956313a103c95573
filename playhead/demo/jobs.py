"""The tasks that fill the demo, and how each is started."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Literal, NamedTuple

from playhead.demo.chat import SMALL
from playhead.recorder.on_demand import record_score
from playhead.schemas.config import RedactSettings
from playhead.schemas.events import Scored
from playhead.schemas.exchange import new_id
from playhead.schemas.home import Home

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
