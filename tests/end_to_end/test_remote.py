"""The command line on a laptop, against a team's server."""

import json
import shlex
import sys

import pytest

from playhead.config.home import Home
from support.journals import write
from support.processes import KEY, SMALL_AGENT, Workspace
from support.provider import question
from support.site import PAYMENT_SETTINGS, failed_booking, payer, payment, site_in, support_chat

pytestmark = pytest.mark.slow

TOKEN = "token-5d2f48e6a0b47c1e9a3b5d2f48e6a0b4"
LEAKS = "import os, sys; print(dict(os.environ), flush=True); os.execv(sys.argv[1], sys.argv[1:])"


class Team:
    """A server with runs in two projects, and a laptop that has no embedded engine."""

    def __init__(self, site, laptop):
        self.site, self.laptop = site, laptop
        self.url = f"http://127.0.0.1:{site.serve.dashboard_port}"
        (laptop.folder / "chdb.py").write_text("raise SystemExit('the laptop opened the engine')")
        laptop.env |= {"PYTHONPATH": str(laptop.folder), "PLAYHEAD_SERVER": self.url, "PLAYHEAD_TOKEN": TOKEN}
        laptop.configure(PAYMENT_SETTINGS)
        stories = [
            failed_booking("trip"),
            support_chat("chat \u00e9/1", user="user1"),
            payment("gift", task="Pay"),
            payment("good", "credit", task="Pay"),
        ]
        for story in stories:
            write(Home(site.workspace.home), *story.exchanges, events=story.events)
        self.keys = {role: self.create_key(role) for role in ("view", "admin")}

    def create_key(self, role):
        return self.cli("keys", "create", f"shop-{role}", "--role", role, "--project", "shop").stdout.strip()

    def cli(self, *arguments, role=None, **options):
        if role:
            options["PLAYHEAD_TOKEN"] = self.keys[role]
        return self.laptop.cli(*arguments, **options)

    def send(self, label, text="Hello"):
        headers = {"x-playhead-token": self.keys["admin"], "x-playhead-run": label}
        assert self.site.serve.post("/openai/chat/completions", question(text), headers).status == 200

    def follow(self, output, label, **options):
        """Run the command that Playhead printed after a label."""
        [line] = [line for line in output.splitlines() if line.strip().startswith(label) and "playhead " in line]
        return self.cli(*shlex.split(line.partition("playhead ")[2]), **options)


@pytest.fixture(scope="module")
def team(tmp_path_factory):
    server_folder, laptop_folder = tmp_path_factory.mktemp("server"), tmp_path_factory.mktemp("laptop")
    with site_in(server_folder, PLAYHEAD_TOKEN=TOKEN) as site, Workspace(laptop_folder) as laptop:
        yield Team(site, laptop)
        assert not (laptop.home / "store").exists()
        assert not laptop.files_holding(TOKEN)


@pytest.mark.parametrize(
    ("command", "exits"),
    [
        ("runs --json", 0),
        ("runs --user user1", 0),
        ("show trip", 0),
        ("show 'chat \u00e9/1' --json", 0),
        ("show nothing", 2),
        ("stats --json", 0),
        ("versions", 0),
        ("why gift", 0),
        ("why --json", 0),
        ("diff gift good", 0),
        ("sql 'SELECT id, status FROM runs ORDER BY id' --csv", 0),
        ("sql 'DROP TABLE runs'", 2),
        ("keys list", 0),
        ("audit", 0),
    ],
)
def test_a_command_prints_what_it_prints_on_the_server(team, command, exits):
    arguments = shlex.split(command)
    there = team.site.workspace.cli(*arguments, exits=exits)
    here = team.cli(*arguments, exits=exits)
    assert (here.stdout, here.stderr) == (there.stdout, there.stderr)
    assert here.stdout or here.stderr


def test_a_tape_is_the_same_and_a_backup_brings_a_run_back(team):
    team.site.workspace.cli("export", "trip", "-o", "trip.jsonl")
    team.cli("export", "-o", "trip.jsonl", "--", "trip")
    tape = (team.laptop.folder / "trip.jsonl").read_bytes()
    assert tape == (team.site.workspace.folder / "trip.jsonl").read_bytes()

    team.cli("export", "--all", "-o", "all.zip")
    team.cli("delete", "trip", "--yes")
    team.cli("show", "trip", exits=2)
    team.cli("import", "all.zip")
    team.cli("export", "trip", "-o", "again.jsonl")
    assert (team.laptop.folder / "again.jsonl").read_bytes() == tape


def test_a_key_has_its_role_and_its_project(team):
    team.send("ticket-1")
    listed = json.loads(team.cli("runs", "--json", role="view").stdout)["runs"]
    assert {run["project"] for run in listed} == {"shop"}
    assert "there is no run 'gift'" in team.cli("show", "gift", role="view", exits=2).stderr
    assert "role" in team.cli("delete", "ticket-1", "--yes", role="view", exits=2).stderr

    assert "status is now failed" in team.cli("score", "ticket-1", "--fail", role="view").stderr
    team.cli("stop", "ticket-1", role="admin")
    team.cli("resolve", "ticket-1", "--note", "done", "--resume", role="admin")
    log = json.loads(team.cli("audit", "--target", "@shop:ticket-1", "--json", role="admin").stdout)["entries"]
    changes = [(entry["by"], entry["action"]) for entry in log]
    assert changes == [("shop-admin", "resume"), ("shop-admin", "stop"), ("shop-view", "score")]


def test_a_viewer_replays_a_run_whose_agent_never_sees_the_key(team):
    team.send("ticket-2", "Where is it?")
    team.site.provider.seen.clear()
    agent = [sys.executable, "-c", LEAKS, *SMALL_AGENT, "Where is it?"]
    copies = {"OPENAI_CUSTOM_HEADERS": f"x-playhead-token: {team.keys['view']}"}
    replayed = team.cli("replay", "ticket-2", "--", *agent, role="view", **copies)
    assert "PLAYHEAD_TOKEN" in replayed.stdout
    assert team.keys["view"] not in replayed.stdout + replayed.stderr
    assert not team.site.provider.seen
    assert team.follow(replayed.stderr, "next", role="view").stdout


def test_a_run_stays_on_the_laptop_until_it_is_shared(team):
    provider = {"OPENAI_BASE_URL": f"{team.site.provider.url}/v1", "OPENAI_API_KEY": KEY}
    recorded = team.cli("run", "--", *SMALL_AGENT, "My own try", **provider)
    assert "My own try" in team.follow(recorded.stderr, "next").stdout
    assert "No run matches" in team.cli("runs", "-q", "My own try").stderr
    assert "Imported run @shop:" in team.follow(recorded.stderr, "share", role="admin").stderr


def test_paid_work_needs_an_admin_and_its_results_reach_the_server(team):
    team.site.answers_with(payer("credit"))
    upstream = f"--upstream=openai={team.site.provider.url}/v1"
    compare = ["compare", "gift", "--model", "recorded", "--mock", "pay=paid", upstream]
    assert "needs the role admin" in team.cli("evaluate", "last", role="view", exits=2).stderr

    compared = team.cli(*compare, exits=1, OPENAI_API_KEY=KEY)
    assert "credit" in team.follow(compared.stdout, "To see").stdout
    team.cli("evaluate", "trip", exits=1)
    [score] = json.loads(team.cli("show", "trip", "--json").stdout)["scores"]
    assert (score["name"], score["source"]) == ("by_card", "evaluator")


def test_an_experiment_links_to_its_report_on_the_server(team):
    (team.laptop.folder / "tasks.csv").write_text("id,input,expected\n1,Hi,paid\n")
    variants = f"command = {json.dumps([*SMALL_AGENT, '{input}'])}\ntasks = 'tasks.csv'\n[variants.a]\n[variants.b]\n"
    (team.laptop.folder / "try.toml").write_text(variants)
    provider = {"OPENAI_BASE_URL": f"{team.site.provider.url}/v1", "OPENAI_API_KEY": KEY}
    report = json.loads(team.cli("experiment", "try.toml", "--json", role="admin", **provider).stdout)
    assert report["url"].startswith(team.url)
    page = team.site.get(report["url"].removeprefix(team.url), {"authorization": f"Bearer {team.keys['view']}"})
    assert page.status == 200


def test_a_proof_is_stored_on_the_server(team):
    team.site.answers_with(payer("credit", "gift"))
    prove = ["--prove", "--mock", "pay=paid", f"--upstream=openai={team.site.provider.url}/v1"]
    team.cli("why", "gift", *prove, OPENAI_API_KEY=KEY)
    assert json.loads(team.cli("why", "gift", "--json").stdout)["basis"] == "replay"


def test_the_proxys_port_and_a_wrong_token_are_named(team):
    proxy = f"http://127.0.0.1:{team.site.serve.port}"
    assert "is Playhead's proxy" in team.cli("runs", exits=2, PLAYHEAD_SERVER=proxy).stderr
    assert "does not accept PLAYHEAD_TOKEN" in team.cli("runs", exits=2, PLAYHEAD_TOKEN="phk_wrong").stderr
    assert "needs a key" in team.cli("doctor", exits=1, PLAYHEAD_TOKEN="").stdout
