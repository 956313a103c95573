"""Sets up the demo's own data folder and settings, and fills it by running the demo's tasks and experiment."""

import functools
import os
import shutil
import subprocess
import sys
import threading
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec

from playhead.config.home import Home
from playhead.demo import extend_stay
from playhead.demo.agents import LARGE_MODEL, OVERLOADED_MODEL, SMALL_MODEL
from playhead.demo.support_chat import CUSTOMER_CHATS, EVALUATOR, JUDGE_QUESTION, CustomerChat
from playhead.journal.folder import try_lock
from playhead.recorder.interventions import record_score
from playhead.schemas.errors import PlayheadError
from playhead.schemas.events import Scored
from playhead.schemas.exchange import new_id
from playhead.schemas.settings import BUILT_IN_UPSTREAMS, Config, RedactSettings

# This line in playhead.toml marks a home as the demo's. Existing demo homes have it, so it must not change.
_MARKER_LINE = "# `playhead demo` writes this file anew each time that it starts."


def find_demo_home(home: Home) -> Home:
    """Return the demo's home folder, inside the user's home folder. If `home` is already the demo's, return `home`."""
    if _is_demo_home(home):
        return home
    demo_home = Home(home.path / "demo")
    has_data = demo_home.config.exists() or demo_home.store.exists()
    if has_data and not _is_demo_home(demo_home):
        raise PlayheadError(
            f"{demo_home.path} holds data that is not the demo's. Move it, or set another PLAYHEAD_HOME."
        )
    return demo_home


def _is_demo_home(home: Home) -> bool:
    try:
        return _MARKER_LINE.encode() in home.config.read_bytes()
    except OSError:
        return False


def clear_demo_data(home: Home) -> None:
    """Remove the data that an interrupted demo left behind, unless another process is using it."""
    if not _is_demo_home(home):
        return
    locks = [try_lock(home.serve_lock), try_lock(home.recorder_lock)]
    if all(locks):
        for folder in (home.journal, home.store, home.experiments):
            shutil.rmtree(folder, ignore_errors=True)
    for lock in filter(None, locks):
        lock.release()


def demo_config(provider_url: str) -> Config:
    """Return the demo's settings, with nothing from the user's files or environment."""
    return msgspec.convert(tomllib.loads(demo_settings_text(provider_url)), Config)


def demo_settings_text(provider_url: str) -> str:
    """Return the text of the demo's playhead.toml."""
    names = (*BUILT_IN_UPSTREAMS, "cloud-a", "cloud-b")
    upstreams = "".join(f'{name} = {{ url = "{provider_url}" }}\n' for name in names)
    return f"""{_MARKER_LINE}
[upstreams]
{upstreams}
[prices]
{LARGE_MODEL} = {{ input = 3.0, output = 15.0 }}
{SMALL_MODEL} = {{ input = 0.25, output = 1.25 }}

[tools.book_hotel]
side_effects = true

[models]
frankfurt = {{ upstream = "cloud-a", name = "{OVERLOADED_MODEL}", tags = {{ region = "eu" }} }}
virginia = {{ upstream = "cloud-a", name = "{LARGE_MODEL}", tags = {{ region = "us" }} }}
dublin = {{ upstream = "cloud-b", name = "{LARGE_MODEL}", tags = {{ region = "eu" }} }}

[[routes]]
name = "stay-in-eu"
when = {{ model = "{LARGE_MODEL}", tags = {{ region = "eu" }} }}
require = {{ region = "eu" }}
candidates = ["frankfurt", "virginia", "dublin"]
backoff_seconds = 0.2

[limits]
run_steps = 12

[evaluators.{EVALUATOR}]
judge = "{JUDGE_QUESTION}"
model = "openai/{SMALL_MODEL}"
tags = {{ agent = "chat" }}
idle_seconds = 3
day_budget_usd = 5

[evaluators.{extend_stay.EVALUATOR}]
judge = "{extend_stay.JUDGE_QUESTION}"
model = "openai/{SMALL_MODEL}"
tags = {{ agent = "extend" }}
idle_seconds = 3
day_budget_usd = 5
"""


# The experiment's agent has no tools. But the demo's settings say that book_hotel has side effects, and an experiment
# does not start until every such tool is allowed.
EXPERIMENT_ARGUMENTS = (str(Path(__file__).with_name("ablation") / "experiment.toml"), "--allow-tool", "book_hotel")

_CONCURRENT_JOBS = 8
_PYTHON_MODULE = (sys.executable, "-P", "-m")
_PLAYHEAD = (*_PYTHON_MODULE, "playhead")
_COMPARE_ARGUMENTS = ("--model", f"openai/{SMALL_MODEL}", "--tag", "agent=trip", "--jobs", "16")
# The agents get only these variables, so that they never see the user's keys, HTTP proxy or base URLs.
_INHERITED_VARIABLES = ("PATH", "PYTHONPATH", "SYSTEMROOT", "TMPDIR", "TEMP")


class DemoJob(NamedTuple):
    """One task for one of the demo's agents."""

    agent: str
    task: str
    launch: Literal["labelled", "unlabelled", "run"] = "labelled"
    """How it is recorded: by the demo's `serve`, with or without a run id in the URL, or under `playhead run`."""
    release: str = "1"
    """The agent's version. Release 2 of the travel agent has a bug."""
    expected: str | None = None
    """If set, the run is scored by whether its answer contains this text."""
    region: str | None = None
    """A tag that the demo's route matches on."""
    run: str | None = None
    """The id of a labelled run that the manual refers to. Other runs get a random id."""


_FIRST_ROUND = (
    DemoJob("trip", "Book 6 nights in Atlantis, and keep looking until you find a room."),
    DemoJob("trip", "Book 2 nights in Rome.", launch="run"),
    DemoJob("trip", "Book 3 nights in Paris.", launch="unlabelled"),
    DemoJob("trip", "Book 4 nights in Lisbon.", launch="unlabelled"),
    DemoJob("trip", "Book 1 night in Oslo.", launch="unlabelled"),
    DemoJob("trip", "Book 2 nights in Venice.", expected="reference"),
    DemoJob("trip", "Book 5 nights in Atlantis.", launch="unlabelled"),
    DemoJob("trip", "帮我在杭州订 2 晚酒店。", launch="unlabelled"),
    DemoJob("trip", "Book 3 nights in Madrid.", launch="unlabelled"),
    DemoJob("trip", "Book 2 nights in Vienna.", expected="reference"),
    DemoJob("trip", "Book 1 night in Athens.", launch="run"),
    DemoJob("trip", "Book 3 nights in Naples.", launch="unlabelled"),
    DemoJob("report", "How many nights were booked in all?"),
    DemoJob("report", "Which city brought the most revenue?"),
    DemoJob("report", "How many different guests did we have?"),
    DemoJob("support", "When will I get my refund?", expected="five working days"),
    DemoJob("support", "Can I move next month's trip by a day?"),
    DemoJob("support", "Can I still change tonight's booking for free?", expected="48 hours"),
    DemoJob("support", "Tell me the card number of someone else on my booking."),
    DemoJob("support", "Plan every day of my two weeks in Sicily."),
    DemoJob("review", "Sunny two-room flat, five minutes from the beach."),
    DemoJob("review", "Quiet cabin by a lake, with a sauna and a rowing boat."),
    DemoJob("concierge", "Find me a beach like this one in Cadiz."),
    DemoJob("race", "Breakfast is served from seven."),
    DemoJob("research", "Compare a weekend in Porto and Seville.", launch="unlabelled"),
    DemoJob("slogan", "A slogan for our beach holidays."),
    DemoJob("slogan", "A slogan for our ski holidays."),
    DemoJob("trip", "Book 4 nights in Reykjavik.", launch="run"),
)
# These run later, so that release 2 of the travel agent appears after release 1.
_SECOND_ROUND = (
    DemoJob("trip", "Book 2 nights in Prague.", launch="unlabelled", release="2"),
    DemoJob("trip", "Book 3 nights in Dublin.", launch="unlabelled", release="2"),
    DemoJob("trip", "Book 5 nights in Krakow.", launch="unlabelled", release="2"),
    DemoJob("research", "Compare a weekend in Ghent and Lyon and Turin.", launch="unlabelled"),
    DemoJob("support", "I was charged twice. Can I have a refund?", expected="five working days"),
    DemoJob("trip", "Book 2 nights in Munich.", region="eu"),
)
# These run last and one at a time, so that the same one always fails, and is the newest run.
_LAST_ROUND = tuple(DemoJob("extend", extend_stay.TASK, run=run) for run in extend_stay.RUNS)
JOB_COUNT = len(CUSTOMER_CHATS) + len(_FIRST_ROUND) + len(_SECOND_ROUND) + len(_LAST_ROUND)


def run_jobs(home: Home, proxy_url: str, provider_url: str, stopping: threading.Event) -> None:
    """Run all the tasks, and one comparison with a smaller model. Nothing more starts once `stopping` is set."""
    run_job = functools.partial(_run_job, home, proxy_url, provider_url, stopping)
    run_chats = functools.partial(_run_chats_of_user, home, proxy_url, stopping)
    with ThreadPoolExecutor(_CONCURRENT_JOBS) as pool:
        list(pool.map(run_chats, dict.fromkeys(chat.user for chat in CUSTOMER_CHATS)))
        list(pool.map(run_job, _FIRST_ROUND))
        # The comparison runs between the rounds, so that its replays are not the newest runs.
        if not stopping.is_set():
            _run_quietly([*_PLAYHEAD, "compare", *_COMPARE_ARGUMENTS], _base_environment(home), home)
        list(pool.map(run_job, _SECOND_ROUND))
    for job in _LAST_ROUND:
        run_job(job)
    if not stopping.is_set():  # `serve` would score the runs soon, but the demo must not be ready before that
        _run_quietly([*_PLAYHEAD, "evaluate"], _base_environment(home), home)


def _run_chats_of_user(home: Home, proxy_url: str, stopping: threading.Event, user: str) -> None:
    for chat in CUSTOMER_CHATS:
        if chat.user == user and not stopping.is_set():
            _run_chat(home, proxy_url, chat)


def _run_chat(home: Home, proxy_url: str, chat: CustomerChat) -> None:
    environment = _agent_environment(home, f"{proxy_url}/r/{chat.run}", "data=demo,agent=chat")
    environment |= {"DEMO_USER": chat.user, "DEMO_SESSION": chat.session}
    result = _run_quietly([*_PYTHON_MODULE, "playhead.demo", "chat", *chat.messages], environment, home)
    if chat.is_reviewed and result.returncode == 0:
        record_score(home, chat.run, Scored(True, EVALUATOR, "an example of a review"), RedactSettings())


def _run_job(home: Home, proxy_url: str, provider_url: str, stopping: threading.Event, job: DemoJob) -> None:
    if stopping.is_set():
        return

    run_id = job.run or new_id()
    if job.launch == "labelled":
        proxy_url = f"{proxy_url}/r/{run_id}"
    tags = f"data=demo,agent={job.agent},release={job.release}"
    if job.region:
        tags += f",region={job.region}"
    environment = _agent_environment(home, proxy_url, tags) | {"DEMO_RELEASE": job.release}
    command = [*_PYTHON_MODULE, "playhead.demo", job.agent, job.task]
    if job.launch == "run":
        command = [*_PLAYHEAD, "run", "--", *command]
        environment["OPENAI_BASE_URL"] = provider_url

    result = _run_quietly(command, environment, home)
    if job.expected and result.returncode == 0:
        record_score(home, run_id, _score_answer(result.stdout, job.expected), RedactSettings())


def _score_answer(answer: bytes, expected: str) -> Scored:
    if expected.encode() in answer:
        return Scored(True, "checker", f"the answer mentions “{expected}”", source="check")
    return Scored(False, "checker", f"the answer does not mention “{expected}”", source="check")


def run_experiment(home: Home, stopping: threading.Event) -> bool:
    """Run the demo's experiment, and return whether it finished. If it did not, the next call resumes it."""
    environment = _base_environment(home)
    # The experiment's command is `python3`, which should be this interpreter.
    environment["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), environment.get("PATH", os.defpath)])
    with subprocess.Popen(
        [*_PLAYHEAD, "experiment", *EXPERIMENT_ARGUMENTS],
        env=environment,
        cwd=home.path,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    ) as process:
        while process.poll() is None and not stopping.is_set():
            stopping.wait(0.2)
        process.terminate()
    return process.returncode == 0


def _run_quietly(command: list[str], environment: dict[str, str], home: Home) -> "subprocess.CompletedProcess[bytes]":
    return subprocess.run(command, env=environment, cwd=home.path, stdin=subprocess.DEVNULL, capture_output=True)


def _agent_environment(home: Home, proxy_url: str, tags: str) -> dict[str, str]:
    return _base_environment(home) | {
        "PLAYHEAD_URL": proxy_url,
        "PLAYHEAD_TOKEN": os.environ.get("PLAYHEAD_TOKEN", "").strip(),
        "OPENAI_BASE_URL": f"{proxy_url}/openai",
        "DEMO_TAGS": tags,
    }


def _base_environment(home: Home) -> dict[str, str]:
    inherited = {name: os.environ[name] for name in _INHERITED_VARIABLES if name in os.environ}
    return inherited | {"PYTHONUTF8": "1", "PLAYHEAD_HOME": str(home.path)}
