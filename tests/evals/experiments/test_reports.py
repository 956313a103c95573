"""One experiment, in the terminal, as Markdown, in the store and on its page."""

import re
from urllib.parse import urlencode

import jsonschema_rs
import pytest
from markdown_it import MarkdownIt
from playwright.sync_api import expect

from support.browser import chromium, overflows, page_of
from support.http import Upstream
from support.lab import PRICES, PYTHON, Lab
from support.processes import Workspace

HOSTILE = "<img src=x onerror=alert(1)> | [a](http://x) @team \x1b[2J"
VARIANTS = '[variants.full]\n[variants."no-planner"]\nenv = { PLANNER = "0" }\n[variants."<b>|x"]\nenv = { A = "1" }'


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    with Workspace(tmp_path_factory.mktemp("ran")) as workspace:
        lab = Lab(workspace, lambda answer: workspace.enter_context(Upstream(answer)))
        hook = workspace.enter_context(Upstream(lambda request: (200, {}, b"")))
        lab.write("playhead.toml", f'{PRICES}limits.run_steps = 2\nhandoff.webhook = "{hook.url}"')
        hurt = {"tier": "<i>hard", "then": "answer *= variant != 'no-planner'"}
        rows = [
            hurt | {"input": HOSTILE, "expected": HOSTILE},
            *[hurt] * 7,
            {"tier": "easy\n\n# H", "then": "ask('1'); ask('2')"},
        ]
        lab.set_up(rows, 'description = "# A <u>trial</u>"', VARIANTS)
        lab.serve, lab.hook = workspace.serve(), hook
        lab.done = lab.cli("--markdown", "report.md")
        lab.report = lab.done.report
        lab.serve.settle()
        yield lab


def test_the_terminal_has_a_row_for_each_variant_and_the_advice(ran):
    rows = [re.split(r"\s{2,}", line) for line in ran.done.stdout.splitlines()]
    row = next(row for row in rows if row[0] == "no-planner")
    assert row[1:3] == ["0% of 9", "-88.9 (-100 to -25.4)"]
    assert "keep: no-planner loses 88.9 points" in ran.done.stdout
    assert f"hurt    {ran.report['variants']['no-planner']['hurt'][0]['url']}" in ran.done.stdout
    assert "\x1b" not in ran.done.stdout
    assert "full crashed on task 9" in ran.done.stderr


def test_markdown_keeps_text_as_text(ran):
    html = MarkdownIt("gfm-like", {"linkify": False}).render((ran.folder / "report.md").read_text("utf-8"))
    assert not {*re.findall(r"<(\w+)", html)} & {"img", "b", "i", "u", "h1"}
    assert "<td>&lt;b&gt;|x</td>" in html
    assert "@team" not in html
    assert "\x1b" not in html
    assert {link.partition("?")[0].split("/")[3] for link in re.findall(r'href="(.*?)"', html)} == {
        "diff",
        "experiments",
    }
    assert ran.serve.get(f"/api/experiments/{ran.report['id']}/report.md").text == (ran.folder / "report.md").read_text(
        "utf-8"
    )


def test_each_trial_is_a_run_with_tags_and_a_score_and_stays_out_of_the_overview(ran):
    hurt_task = ran.report["variants"]["no-planner"]["hurt"][0]
    experiment_id = ran.report["id"]
    run = ran.serve.api(f"runs/{hurt_task['run']}")
    assert run["tags"] == {
        "experiment": experiment_id,
        "variant": "no-planner",
        "task": "1",
        "tier": "<i>hard",
        "playhead.trial": "",
    }
    assert run["exit_code"] == 0
    assert [(one["name"], one["ok"]) for one in run["scores"]] == [("expected", False)]
    assert len(ran.serve.api(f"runs?tag=experiment={experiment_id}&real=true")["runs"]) == 27
    assert [ran.serve.api(f"overview{query}")["total"]["figures"]["calls"] for query in ("", "?tag=experiment")] == [
        0,
        46,
    ]
    assert ran.serve.api("runs?attention=true")["runs"] == []
    assert ran.hook.seen == []
    assert "--tag experiment" in ran.workspace.cli("runs").stderr
    assert ran.serve.api(f"experiments/{experiment_id}")["experiment"] == ran.report | {"results": []}


def test_the_trials_behind_a_figure_are_those_that_it_counted(ran):
    def listed(**query):
        return ran.serve.api(f"experiments/{ran.report['id']}/trials?{urlencode(query)}")

    for name, variant in ran.report["variants"].items():
        for tier, metrics in {"": variant, **variant["tiers"]}.items():
            assert listed(variant=name, tier=tier, only="passed")["total"] == metrics["successes"]
            assert listed(variant=name, tier=tier, only="judged")["total"] == metrics["trials"] - metrics["unjudged"]
        seconds = [trial["seconds"] for trial in listed(variant=name)["trials"]]
        assert sum(seconds) / len(seconds) == pytest.approx(variant["mean_seconds"])


def test_the_report_is_as_the_api_describes_it(ran):
    spec, page = ran.serve.api("openapi.json"), ran.serve.api(f"experiments/{ran.report['id']}")
    schema = spec["paths"]["/api/experiments/{id}"]["get"]["responses"]["200"]["content"]["application/json"]["schema"]
    assert [
        error.message for error in jsonschema_rs.iter_errors(schema | {"components": spec["components"]}, page)
    ] == []


def test_a_trial_replays_offline(ran):
    run = ran.report["variants"]["no-planner"]["hurt"][1]["baseline_run"]
    assert ran.workspace.cli("replay", run, "--", *PYTHON, "agent.py", "task 2").stdout == "task 2\n"


def test_the_page_plots_the_intervals_and_leads_to_a_pair_side_by_side(ran):
    with chromium() as browser, page_of(browser, ran.serve) as page:
        page.goto("/experiments")
        page.get_by_role("link", name="x", exact=True).click()
        page.wait_for_url("**/experiments/*")
        expect(page.locator("#overall")).to_contain_text("keep planner")
        plot = page.locator("#overall").get_by_role("img", name="-88.9 (-100 to -25.4) points")
        bar, zero = (plot.locator(part).bounding_box() for part in (".bar", ".zero"))
        assert bar["x"] + bar["width"] < zero["x"]
        assert not overflows(page)
        page.set_viewport_size({"width": 400, "height": 800})
        row = page.locator("#overall tbody tr", has_text="no-planner")
        expect(page.locator("#overall table.stacked")).to_be_visible()
        assert not overflows(page)
        for figure, trials in [("0%", 0), ("9", 9)]:
            row.get_by_role("link", name=figure, exact=True).click()
            expect(page.locator("h1")).to_contain_text(f"{trials} trials of no-planner")
            expect(page.locator("tbody tr")).to_have_count(trials)
            page.go_back()
        page.set_viewport_size({"width": 1440, "height": 800})
        page.get_by_text("helped 0 tasks and hurt 8").click()
        page.get_by_role("link", name="<img src=x").click()
        page.wait_for_url("**/diff?*")
        expect(page.locator("#sides b")).to_have_text(["full", "no-planner"])
