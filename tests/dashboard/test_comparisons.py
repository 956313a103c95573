"""Starting, listing and resuming comparisons, on a real `serve`."""

import signal
import subprocess
import threading

import pytest

from support.http import JSON, PATIENCE, fetch, wait_for
from support.provider import completion
from support.site import site_in
from support.stories import Story

pytestmark = pytest.mark.slow

SETTINGS = """
[prices]
other = { input = 1000, output = 1000 }
[evaluators.agrees]
command = ["grep", "-q", "Yes"]
sample = 0
"""
PROMPT = "You answer questions. Be brief."


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with site_in(tmp_path_factory.mktemp("site"), SETTINGS) as site:
        yield site


class HeldModel:
    """Answers the first `free` calls at once, and the others after `release` is set."""

    def __init__(self, site, free=100):
        self.release = threading.Event()
        self._tickets = threading.Semaphore(free)
        site.answers_with(self)

    def __call__(self, request):
        if not self._tickets.acquire(blocking=False):
            self.release.wait(PATIENCE)
        return 200, JSON, completion("Yes", model="other")


def ask_questions(site, topic, numbers=range(3)):
    for number in numbers:
        story = Story(f"{topic}-{number}")
        story.talk(f"About {topic}?", PROMPT).says("Yes")
        site.tell(story)


def start(site, path, **request):
    response = site.ask(path, request)
    assert response.status == 202, response.text
    return response.json


def finish(site, job):
    return wait_for(lambda: (found := site.api(f"jobs/{job['id']}"))["state"] != "running" and found)


def quote(site, path, **request):
    return fetch(site.serve.dashboard_port, "POST", f"/_pages/{path}", request, JSON).json


def wait_for_unfinished(site, done, is_running):
    def find():
        for found in site.api("comparisons")["unfinished"]:
            if (found["status"]["done"], found["is_running"]) == (done, is_running):
                return found
        return None

    return wait_for(find)


def terminal_arguments(site, topic, *more):
    return ["compare", "--model", "openai/other", f"--upstream=openai={site.provider.url}/v1", "-q", topic, *more]


def discard(site, unfinished):
    fetch(site.serve.dashboard_port, "POST", f"/comparisons/{unfinished['id']}/discard", b"", {})
    assert site.api("comparisons")["unfinished"] == []


def test_an_edit_is_estimated_for_free_and_tried_on_the_filtered_runs_with_a_control_and_an_evaluator(site):
    ask_questions(site, "pears", range(2))
    ask_questions(site, "plums", range(1))
    HeldModel(site)
    request = {"system": PROMPT.replace("brief", "kind"), "control": True, "evaluators": ["agrees"]}
    assert quote(site, "comparisons?q=pears", **request)["text"].startswith("4 replays of 2 runs.")
    assert site.provider.seen == []

    job = finish(site, start(site, "comparisons?q=pears", **request))
    assert (job["state"], job["title"], job["progress"]["fraction"]) == ("done", "An edit of the prompt on 2 runs", 1)
    prompts = sorted(sent.json["messages"][0]["content"] for sent in site.provider.seen)
    assert prompts == [PROMPT] * 2 + [request["system"]] * 2
    report = site.api(f"comparisons/{job['result']['comparison']}")["comparison"]
    assert {result["run"] for result in report["results"]} == {"pears-0", "pears-1"}
    assert (report["control_counts"]["same"], report["success"]["candidate"]["hits"]) == (2, 2)
    assert site.api("comparisons")["unfinished"] == []


@pytest.mark.parametrize(
    ("query", "body", "problem"),
    [
        ("q=nothing", {}, "no run in this list can be compared"),
        ("", {"model": "nowhere/x"}, "names no model"),
        ("", {"evaluators": ["agree"]}, "the settings have no evaluator 'agree'"),
        ("", {"check": "true"}, "check"),
        ("", {"model": "openai/unpriced", "budget": 1}, "no price is known for unpriced"),
    ],
)
def test_a_bad_request_is_refused_before_anything_is_sent(site, query, body, problem):
    ask_questions(site, "figs", range(1))
    HeldModel(site)
    response = site.ask(f"comparisons?{query}", body)
    assert (response.status, site.provider.seen) == (400, [])
    assert problem in response.json["error"]["message"]


def test_the_form_says_when_a_list_has_no_run_to_compare(site):
    page = site.get("/comparisons/new?q=nothing")
    assert (page.status, "No run to compare" in page.text, "data-start" in page.text) == (200, True, False)


def test_a_comparison_runs_once_and_resumes_on_the_same_runs_after_a_cancel_and_a_restart(site):
    ask_questions(site, "limes")
    model = HeldModel(site, free=1)
    job = start(site, "comparisons?q=limes", model="openai/other", budget=50)
    running = wait_for_unfinished(site, done=1, is_running=True)
    assert running["job"] == job["id"]
    assert start(site, "comparisons?q=limes", model="openai/other")["id"] == job["id"]
    assert start(site, f"comparisons/{running['id']}/resume")["id"] == job["id"]
    others = [f"--upstream={name}={site.provider.url}" for name in ("anthropic", "gemini")]
    assert "running already" in site.workspace.cli(*terminal_arguments(site, "limes", *others), exits=2).stderr

    assert site.ask(f"jobs/{job['id']}/cancel", {}).json["state"] == "cancelled"
    model.release.set()
    site.serve.stop()
    site.start()
    ask_questions(site, "limes", [3])
    interrupted = wait_for_unfinished(site, done=1, is_running=False)
    assert (interrupted["id"], interrupted["budget"]) == (running["id"], 50)
    assert "1 of 3 replays, at least $0.11 spent" in site.get("/comparisons").text
    assert "counts at the most that it could cost" in quote(site, f"comparisons/{running['id']}/resume")["text"]

    HeldModel(site)
    assert finish(site, start(site, f"comparisons/{running['id']}/resume"))["state"] == "done"
    report = site.api(f"comparisons/{running['id']}")["comparison"]
    assert (report["runs"], report["resumed"], len(site.provider.seen)) == (3, 1, 2)
    assert (report["spent_at_least_usd"], report["spent_is_a_bound"]) == (pytest.approx(0.33), True)


def test_a_spent_budget_stays_in_force_until_it_is_raised(site):
    ask_questions(site, "dates")
    HeldModel(site)
    job = finish(site, start(site, "comparisons?q=dates", model="openai/other", budget=0.3))
    path = f"comparisons/{job['result']['comparison']}"
    assert (job["state"], site.api(path)["is_unfinished"]) == ("unfinished", True)
    assert finish(site, start(site, f"{path}/resume"))["state"] == "unfinished"
    assert finish(site, start(site, f"{path}/resume", budget=20))["state"] == "done"
    assert (len(site.provider.seen), site.api(path)["is_unfinished"]) == (3, False)


def kill_midway(site, arguments):
    """Run the command until one replay has ended, then kill it. Return the comparison as it is listed."""
    model = HeldModel(site, free=1)
    process = site.workspace.start(arguments, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    running = wait_for_unfinished(site, done=1, is_running=True)
    assert site.ask(f"comparisons/{running['id']}/resume", {}).status == 400
    process.send_signal(signal.SIGKILL)
    model.release.set()
    return wait_for_unfinished(site, done=1, is_running=False)


def test_the_dashboard_resumes_what_a_terminal_began(site):
    ask_questions(site, "melons")
    killed = kill_midway(site, terminal_arguments(site, "melons"))
    HeldModel(site)
    assert finish(site, start(site, f"comparisons/{killed['id']}/resume"))["state"] == "done"
    assert len(site.provider.seen) == 2


def test_a_comparison_with_a_command_shows_its_command_line_without_credentials(site):
    ask_questions(site, "grapes")
    check = "sh -c true --api-key sk-proj-0123456789abcdefghijklmnop"
    killed = kill_midway(site, terminal_arguments(site, "grapes", "--fresh", "--check", check))
    assert killed["command_line"].startswith(f"cd {site.workspace.folder} && playhead compare --model openai/other")
    assert "--fresh" not in killed["command_line"]
    assert site.workspace.files_holding("0123456789abcdefghijklmnop") == []
    assert "-q grapes --check" in site.get("/comparisons").text
    assert "with its command line" in site.ask(f"comparisons/{killed['id']}/resume", {}).json["error"]["message"]
    discard(site, killed)


def test_the_dashboard_does_not_send_a_terminals_runs_to_another_upstream(site):
    ask_questions(site, "olives")
    arguments = ["compare", "--model", "openai/other", f"--upstream=openai={site.provider.url}/own/v1", "-q", "olives"]
    killed = kill_midway(site, arguments)
    assert "differ from those" in quote(site, f"comparisons/{killed['id']}/resume")["problem"]
    discard(site, killed)


def delete_while_comparing(site, topic, count):
    """Delete the first of some runs while their replays wait for the model, and return the job once it has ended."""
    ask_questions(site, topic, range(count))
    model = HeldModel(site, free=0)
    job = start(site, f"comparisons?q={topic}", model="openai/other")
    wait_for(lambda: len(site.provider.seen) == count)
    assert fetch(site.serve.dashboard_port, "DELETE", f"/api/runs/{topic}-0").status == 200
    model.release.set()
    return finish(site, job)


def test_a_run_that_is_deleted_during_a_comparison_stays_out_of_its_report(site):
    job = delete_while_comparing(site, "quinces", 3)
    results = site.api(f"comparisons/{job['result']['comparison']}")["comparison"]["results"]
    assert {result["run"] for result in results} == {"quinces-1", "quinces-2"}


def test_a_comparison_whose_runs_are_all_deleted_says_so(site):
    job = delete_while_comparing(site, "medlars", 1)
    assert job["error"] == "the comparison has no result, because all of its runs were deleted."


def test_deleting_a_run_cancels_its_replay(site):
    ask_questions(site, "sloes", range(1))
    model = HeldModel(site, free=0)
    step = site.api("runs/sloes-0")["steps"][0]["id"]
    replay = start(site, f"steps/{step}/replay", model="openai/other")["run"]
    wait_for(lambda: site.provider.seen)
    deletion = fetch(site.serve.dashboard_port, "DELETE", "/api/runs/sloes-0").json
    assert deletion == {"deleted": ["sloes-0"], "replays_kept": [replay]}
    assert site.api(f"runs/{replay}")["status"] != "running"
    model.release.set()

    assert "Beside its original" not in site.get(f"/runs/{replay}").text


def test_a_replay_that_repeats_a_wrong_answer_is_not_green(site):
    ask_questions(site, "haws", range(2))
    site.ask("runs/haws-0/scores", {"ok": False})
    HeldModel(site)
    comparison = finish(site, start(site, "comparisons?q=haws", model="openai/other"))["result"]["comparison"]
    assert site.api(f"comparisons/{comparison}")["failed_originals"] == ["haws-0"]
    page = site.get(f"/comparisons/{comparison}").text
    assert (page.count('class="status clean"'), page.count('class="status unchecked"')) == (1, 1)
