"""Saving a run as a test: the page says what it needs, and the download passes with that."""

import io
import shlex
import tomllib
import zipfile
from urllib.parse import urlencode

import pytest

from support.processes import SDK_AGENT
from support.provider import model
from support.site import failed_booking, site_in
from support.stories import Story

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with site_in(tmp_path_factory.mktemp("site"), "[tools.get_weather]\nside_effects = true") as site:
        yield site


def download(site, run, **query):
    return zipfile.ZipFile(io.BytesIO(site.get(f"/saved-test/download?{urlencode({'run': run} | query)}").body))


def test_a_tool_with_side_effects_is_named_beforehand_and_runs_only_if_allowed(site):
    site.answers_with(model)
    site.workspace.record(site.provider, *SDK_AGENT, "openai-chat")
    run = site.api("runs/last")["id"]
    form = site.api(f"saved-test?run={run}")
    assert (form["needs"]["lacks_command"], form["needs"]["tools"]) == (False, ["get_weather"])
    assert "really run again: get_weather" in site.get(f"/saved-test?run={run}").text
    arguments = shlex.split(form["test_command"].partition("&& playhead")[2])

    download(site, run).extractall(site.workspace.folder)
    refused = site.workspace.cli(*arguments, exits=2).stdout
    assert 'add allow_tools = ["get_weather"] to the case' in refused
    assert "--" not in refused

    download(site, run, allow_tool="get_weather").extractall(site.workspace.folder)
    assert "1 passed" in site.workspace.cli(*arguments).stdout


def test_a_run_through_serve_needs_its_command_and_its_services(site):
    (story := Story("served")).talk().says("Hi")
    story.http("/save", {})
    site.tell(story)
    needs = site.api("saved-test?run=served")["needs"]
    assert (needs["lacks_command"], needs["services"]) == (True, [story.exchanges[-1].upstream])
    suite = tomllib.loads(download(site, "served", command='python "my agent.py" {input}').read("served.toml").decode())
    assert suite["case"][0]["command"] == ["python", "my agent.py", "{input}"]
    assert "open quote" in site.get("/saved-test/download?run=served&command=%22").text


def test_the_page_says_what_a_failed_run_or_an_edited_replay_proves(site):
    steps = site.tell(failed_booking("failed"))["steps"]
    assert "even if that is wrong" in site.get("/saved-test?run=failed").text
    site.answers_with(model)
    replay = site.replay(steps[4]["id"], system="Be brief.")["b_id"]
    page = site.get(f"/saved-test?run={replay}").text
    assert "until your agent has them too" in page
    assert "from before the edits" in page
