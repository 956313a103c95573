"""Runs that come into a project by another way than its keys' calls: by an import, or from an earlier release."""

from contextlib import closing

import pytest

from playhead.config.home import Home
from playhead.operations.server import ServerStore
from playhead.operations.transfer import import_batch, import_run
from playhead.schemas.errors import PlayheadError
from support.journals import write
from support.projects import CANARY, project_story
from support.site import support_chat
from support.team import team_site

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with team_site(tmp_path_factory.mktemp("site")) as site:
        yield site


@pytest.fixture
def store(site):
    """The server's store, as the admin of the project shop reaches it."""
    with closing(ServerStore(f"http://127.0.0.1:{site.serve.dashboard_port}", site.admin.secret)) as store:
        yield store


@pytest.mark.parametrize("origin", ["hr", "default"])
def test_another_projects_tape_never_joins_the_run_that_has_its_label(site, store, origin):
    site.sender.chat(f"from-{origin}")
    tape = project_story(origin, CANARY, f"from-{origin}").recording()
    with pytest.raises(PlayheadError, match="has a different run with the same label"):
        store.perform(import_run, tape)
    assert len(site.admin.get(f"/api/runs/from-{origin}").json["steps"]) == 1


def test_a_backup_of_several_projects_keeps_the_projects_own_run_whole(site, store):
    runs = [project_story("hr", CANARY), project_story("shop", "parcel"), project_story("hr", "leave", "ticket-2")]
    backup = [story.recording() for story in runs]
    for _ in range(2):
        assert "left out @hr:ticket-1, since" in store.perform(import_batch, backup, []).problem
    assert CANARY not in site.admin.get("/api/runs/ticket-1").text
    assert site.admin.get("/api/runs/ticket-2").json["title"] == "Find my leave"


def test_only_a_tape_that_has_another_projects_step_ids_gets_new_ones(site, store):
    stored = project_story("hr", CANARY, "leave")
    write(Home(site.workspace.home), *stored.exchanges)
    renamed = stored.recording()
    renamed.run = "@shop:renamed"
    own = project_story("shop", "parcel", "own").recording()

    for tape, keeps_ids in [(renamed, False), (renamed, False), (own, True)]:
        run = store.perform(import_run, tape).run
        steps = site.admin.get(f"/api/runs/{run.id}").json["steps"]
        assert (run.model_calls, steps[0]["id"] in tape) == (3, keeps_ids)


def test_a_projects_first_key_warns_of_the_runs_whose_labels_already_name_it(site):
    story = support_chat("@helpdesk:matrix.org")
    write(Home(site.workspace.home), *story.exchanges)
    site.serve.settle()

    def create(name, project):
        return site.owner.post("/api/keys", {"name": name, "project": project}).json["warning"]

    assert "such as @helpdesk:matrix.org" in create("first", "helpdesk")
    assert (create("second", "helpdesk"), create("first", "help")) == (None, None)
