"""What happens to one trial, and what the report makes of them all."""

import itertools
import json
import sys

import psutil
import pytest

from playhead.evals.experiments.progress import ExperimentProgress
from playhead.evals.experiments.summary import ReportBuilder
from playhead.render.experiment_text import summary_facts
from support.http import JSON, wait_for
from support.lab import ABLATION, PRICES, PYTHON, echo, warning_kinds
from support.processes import KEY, PLAYHEAD, support_program
from support.provider import completion, in_turns, model


def test_each_round_is_one_task_and_seed_on_all_variants_in_a_seeded_order(lab):
    def order():
        return [trial.key for trial in itertools.chain(*lab.experiment().rounds())]

    lab.set_up(6, "repeat = 2")
    rounds = list(lab.experiment().rounds())
    for first, second in rounds:
        assert first.task == second.task
        assert first.seed == second.seed
    assert [first.repeat for first, _ in rounds] == [1] * 6 + [2] * 6
    assert len({first.seed for first, _ in rounds}) == 12
    assert len({first.variant.name for first, _ in rounds}) == 2

    first_order = order()
    assert order() == first_order
    lab.set_up(6, "repeat = 2\nseed = 1")
    assert order() != first_order


def test_the_report_has_figures_tiers_modules_and_the_tasks_that_changed(lab):
    lab.write("playhead.toml", PRICES)
    hurt, helped = (
        {"tier": tier, "then": f"answer *= variant == '{name}'"}
        for tier, name in (("hard", "full"), ("easy", "no-planner"))
    )
    lab.set_up([helped, helped, hurt, {"tier": "hard", "then": "answer = os.environ['PLAYHEAD_SEED']"}])
    report = lab.run(dashboard="http://d")
    full, no_planner = report.variants.values()
    assert full.success_rate == 0.25
    assert full.mean_tokens == 220
    assert full.cost_per_success == 0.8
    assert full.interval is None
    assert no_planner.success_rate == 0.5
    assert no_planner.delta_success == 0.25
    assert no_planner.delta_tokens.difference == -110
    assert no_planner.cost_per_success == 0.2
    assert {tier: metrics.delta_success for tier, metrics in no_planner.tiers.items()} == {"easy": 1, "hard": -0.5}
    assert full.calls_per_module == {"planner": 1, "main": 1}
    assert no_planner.calls_per_module == {"main": 1}
    assert [task.title for task in no_planner.helped] == ["task 1", "task 2"]
    assert [task.task for task in no_planner.hurt] == ["3"]
    baseline, variant = (trial for trial in report.results if trial.task == "3")
    assert no_planner.hurt[0].url == f"http://d/diff?a={baseline.run}&b={variant.run}"
    assert all(f"“{trial.seed}”" in trial.note for trial in report.results if trial.task == "4")
    assert [(warning.kind, warning.tier) for warning in report.warnings] == [
        ("tier_loses", "hard"),
        ("few_tasks", None),
        ("few_tasks", "easy"),
        ("few_tasks", "hard"),
    ]
    assert report.spent_usd == 1.2
    assert report.exit_status == 0
    assert no_planner.changes == ["PLANNER=0"]
    assert no_planner.models == ["m"]


def test_with_no_check_and_no_expected_success_is_not_measured(lab):
    lab.set_up([{"expected": ""}, {"expected": "", "then": "1 / 0"}])
    report = lab.run()
    no_planner = report.variants["no-planner"]
    assert no_planner.success_rate is None
    assert no_planner.interval is None
    assert no_planner.verdict == "not_measured"
    assert no_planner.crashed == 1
    assert no_planner.mean_tokens == 110
    assert report.spent_usd is None
    assert no_planner.mean_cost_usd is None
    assert report.exit_status == 0


def test_a_crash_or_a_timeout_fails_whatever_was_printed_and_leaves_nothing_running(lab):
    linger = "import subprocess; open('pid', 'w').write(str(subprocess.Popen(['sleep', '600']).pid))"
    lab.set_up([{"then": f"{linger}; print(answer); 1 / 0"}], variants="[variants.full]", check="pass")
    [trial] = lab.run().results
    assert trial.ending == "crashed"
    assert trial.passed is False
    assert trial.note == "exit 1: ZeroDivisionError: division by zero"
    pid = int((lab.folder / "pid").read_text())
    wait_for(lambda: not psutil.pid_exists(pid) or psutil.Process(pid).status() == "zombie")
    lab.set_up([{"then": "time.sleep(600)"}], "timeout_seconds = 0.3", "[variants.full]", check="pass")
    report = lab.run()
    assert report.variants["full"].timed_out == 1
    assert report.variants["full"].success_rate == 0
    assert report.exit_status == 0


@pytest.mark.parametrize(
    ("message", "provider_error"),
    [
        ("maximum context length is 8192 tokens", None),
        ("too many tokens in the request", None),
        ("the model is overloaded", "400, the model is overloaded"),
    ],
)
def test_a_context_that_is_too_long_is_the_agents_failure_and_not_the_providers(lab, message, provider_error):
    lab.provider.answer = lambda request: (400, JSON, {"error": {"message": message}})
    lab.set_up(1, variants="[variants.full]")
    [trial] = lab.run().results
    assert trial.passed is False
    assert trial.provider_error == provider_error


def test_a_fixed_check_judges_the_kept_answers_with_no_call(lab):
    check = "assert 'PLANNER' not in os.environ; sys.exit(sys.stdin.read().strip() != task['{}'])"
    lab.set_up([{"gold": "task 1"}, {}], check=check.format("gold"))
    report = lab.run()
    assert [(variant.successes, variant.unjudged) for variant in report.variants.values()] == [(1, 1), (1, 1)]
    assert report.exit_status == 3
    assert warning_kinds(report)[0] == ("unjudged", "full")
    lab.set_up([{"gold": "task 1"}, {}], check=check.format("input"))
    report = lab.run()
    assert [variant.successes for variant in report.variants.values()] == [2, 2]
    assert len(lab.provider.seen) == 6
    assert [warning.message for warning in report.warnings if warning.kind == "changed"] == [
        "the file check.py changed after 4 trials"
    ]


def test_a_mistyped_switch_is_noticed_even_with_a_model_that_never_repeats_itself(lab):
    lab.set_up(
        [{"then": "ask(os.environ['PLAYHEAD_TRIAL'])"}] * 2,
        variants=ABLATION + '[variants.typo]\nenv = { PLANER = "0" }\n[variants.same]\nmodel = "openai/m"',
    )
    assert warning_kinds(lab.run()) == [("same_requests", "typo"), ("same_requests", "same")]
    count = itertools.count()
    lab.provider.answer = lambda request: (200, JSON, completion(f"number {next(count)}"))
    lab.set_up([{"then": "ask(answer)"}] * 2, variants=ABLATION + '[variants.typo]\nenv = { PLANER = "0" }')
    assert warning_kinds(lab.run()) == [("same_requests", "typo")]


def test_a_variant_changes_the_model_the_words_or_the_upstream(lab, upstream):
    other, elsewhere = upstream(model), upstream(echo)
    lab.write("playhead.toml", f'upstreams.other = {{ url = "{other.url}", api = "anthropic" }}')
    variants = f"""[variants.full]
        [variants.small]\nmodel = "other/small"\nonly = ["planner"]
        [variants.worded]\nreplace = {{ task = "job", absent = "x" }}\nset = {{ temperature = 0 }}
        [variants.moved]\nenv = {{ OPENAI_BASE_URL = "{elsewhere.url}" }}"""
    lab.set_up(1, variants=variants)
    report = lab.run()
    assert [variant.success_rate for variant in report.variants.values()] == [1, 1, 0, 1]
    assert [(seen.path, seen.json["model"], seen.headers["x-api-key"]) for seen in other.seen] == [
        ("/v1/messages", "small", None)
    ]
    assert [seen.json.get("temperature") for seen in lab.provider.seen if b"job" in seen.body] == [0, 0]
    assert len(elsewhere.seen) == 2
    assert warning_kinds(report) == [("unused_change", "worded")]


def test_calls_that_go_around_the_proxy_are_pointed_out(lab):
    lab.set_up(1)
    lab.write("agent.py", "print('task 1')")
    report = lab.run()
    no_planner = report.variants["no-planner"]
    assert warning_kinds(report) == [("no_calls", None)]
    assert no_planner.mean_tokens is None
    assert no_planner.doubt == "no_calls"
    assert report.spent_usd is None


def test_a_reset_runs_before_each_trial_and_stops_all_if_it_fails(lab):
    reset = [*PYTHON, "-c", "import os; open('log', 'a').write('reset ' + os.environ.get('PLANNER', '1') + ',')"]
    lab.set_up([{"then": "open('log', 'a').write('trial,')"}] * 2, f"reset = {json.dumps(reset)}\njobs = 8")
    assert "1 at a time" in lab.cli().stderr
    log = (lab.folder / "log").read_text().split(",")
    assert sorted(log[:-1:2]) == ["reset 0", "reset 0", "reset 1", "reset 1"]
    assert log[1::2] == ["trial"] * 4
    failing_reset = [*PYTHON, "-c", "raise SystemExit('no database')"]
    lab.set_up(2, f"reset = {json.dumps(failing_reset)}")
    assert lab.run(jobs=1).trials == 0
    assert len(lab.provider.seen) == 6
    assert lab.runner.problem.startswith("the reset exited with 1 (no database)")


HOOKED = """
import json, os, urllib.request, playhead

def book(city):
    open("booked", "a").write(os.environ["PLAYHEAD_VARIANT"])
    return "booked"

messages = [{"role": "user", "content": "Book"}]
while messages[-1].get("role") != "assistant":
    body = json.dumps({"model": "m", "messages": messages}).encode()
    reply = json.load(urllib.request.urlopen(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body))
    messages.append(message := reply["choices"][0]["message"])
    for call in message.get("tool_calls", ()):
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": HOOK(book)(city="Rome")})
print(message["content"])
"""


def booking(lab, hook):
    lab.provider.answer = in_turns([("book", {"city": "Rome"})])
    lab.write("hooked.py", HOOKED.replace("HOOK", hook))
    lab.write("mocks.toml", '[[mock]]\ntool = "book"\nresult = "sold out"\n[[mock]]\ntool = "boook"\nresult = "x"')
    command = f"command = {json.dumps([sys.executable, 'hooked.py'])}"
    lab.set_up(
        [{"expected": "booked"}],
        variants=f'[variants.full]\n{command}\n[variants.down]\n{command}\nmocks = "mocks.toml"',
    )


def test_a_mock_answers_for_a_hooked_tool(lab):
    booking(lab, "playhead.tool")
    report = lab.run()
    assert [variant.success_rate for variant in report.variants.values()] == [1, 0]
    assert (lab.folder / "booked").read_text() == "full"
    assert [warning.message for warning in report.warnings if warning.variant] == [
        "the mock of boook applied in no trial of down"
    ]


def test_a_mock_that_cannot_hold_stops_the_experiment(lab):
    booking(lab, "")
    assert lab.run().variants["down"].trials == 0
    assert lab.runner.problem.startswith("book cannot be mocked")


@pytest.mark.slow
def test_trials_that_run_at_once_each_get_their_own_mcp_calls(lab):
    server = [*PLAYHEAD, "mcp", "trip", "--", *support_program("mcp_server"), str(lab.folder / "effects"), "stdio"]
    command = f"command = {json.dumps([*support_program('mcp_client'), 'legacy', *server])}"
    lab.write("mocks.toml", '[[mock]]\ntool = "get_weather"\nresult = "hail"')
    variants = f'[variants.full]\n{command}\n[variants.stormy]\n{command}\nmocks = "mocks.toml"'
    lab.set_up([{"expected": "hail"}], 'match = "contains"\nenv = { PAGES = 1 }', variants)
    report = lab.run()
    assert [(trial.ending, trial.passed) for trial in report.results] == [("finished", False), ("finished", True)]
    assert [lab.workspace.show(trial.run)["tool_calls"] for trial in report.results] == [5, 5]


def test_a_secret_is_not_cut_in_two_before_it_is_scrubbed(lab):
    url = f"postgresql://memory_service_user:{'Pw9VqEkmZ3D8' * 8}@db/memory"
    rows = [
        {"then": f"answer = 'x' * 180 + os.environ['OPENAI_API_KEY']; {end}"}
        for end in ("", "sys.exit('y' * 100 + answer)")
    ]
    lab.set_up(rows, variants=f'[variants.a]\nenv = {{ DATABASE_URL = "{url}" }}')
    assert [text for text in (KEY[:12], "Pw9Vq") if text in repr(lab.run())] == []


def test_no_key_and_nothing_redacted_is_written_down(lab):
    lab.write("playhead.toml", "redact.presets = ['email']")
    leak = "print(os.environ['OPENAI_API_KEY']); answer *= variant == 'full'"
    rows = [{"id": "a@example.com", "input": "mail b@example.com", "then": leak}, {"id": "c@example.com", "then": leak}]
    variants = '[variants.full]\n[variants.other]\nenv = { OPENAI_API_KEY = "sk-other-0a1b2c3d4e5f6a7b" }'
    lab.set_up(
        rows,
        "",
        variants,
        "said = sys.stdin.read(); print(said); sys.exit(2 if 'c@' in task['id'] else '@' not in said)",
    )
    assert len(lab.cli("--markdown", "report.md", exits=3).report["variants"]["other"]["hurt"]) == 1
    assert [lab.workspace.files_holding(text) for text in (KEY, "sk-other", "@example.com")] == [
        [],
        ["x.toml"],
        ["tasks.jsonl"],
    ]


def test_a_call_of_unknown_cost_leaves_the_rest_of_the_spending_as_a_lower_bound(lab):
    lab.set_up(1)
    progress = ExperimentProgress(lab.experiment(), is_fresh=True)
    progress.save_call_cost(0.25)
    progress.save_call_cost(None)
    report = ReportBuilder(lab.experiment(), progress, "http://d").build(0, "it has only begun")
    assert (report.spent_usd, summary_facts(report)[-1]) == (None, "spent at least $0.25")
