"""The routes that save a run as a regression test.

A command from the form is only written into the download. The server never runs it.
"""

import shlex
from collections.abc import Sequence
from typing import Annotated

from fastapi import Query, Response
from msgspec import Struct

from playhead.dashboard.routes.runs import RunId, read_run
from playhead.dashboard.routing import AppServices, RouteRegistry, zip_response
from playhead.dashboard.saved_test import SavedTest
from playhead.evals.suites.file import format_test_command
from playhead.evals.suites.needs import CaseNeeds
from playhead.schemas.errors import PlayheadError
from playhead.schemas.runs import RunSummary

routes = RouteRegistry("Runs")

_RunQuery = Annotated[str, Query(description="A run's id.")]
_CommandQuery = Annotated[
    str, Query(description="The agent's command, quoted as in a shell. The default is the recorded command.")
]
_AllowedQuery = Annotated[
    Sequence[str], Query(description="A tool with side effects that may really run in the test. It can be repeated.")
]


class SavedTestForm(Struct, frozen=True):
    """What a test of a run needs, and how to run it."""

    run: RunSummary
    agent_command: str
    """The recorded command, or an empty string if it is not known."""
    needs: CaseNeeds
    caveats: list[str]
    test_command: str
    """The shell command that unpacks the download and runs it."""


@routes.page("/saved-test", "saved_test.html")
def saved_test_form(services: AppServices, run: _RunQuery) -> SavedTestForm:
    """Get what you must supply for a run's test to pass, and the command that runs it."""
    found = read_run(services.database(), run)
    saved = SavedTest(services, found)
    caveats = list(saved.list_caveats())
    return SavedTestForm(
        found.summary(), shlex.join(saved.command), saved.needs, caveats, format_test_command(found.id)
    )


@routes.get("/api/runs/{id:path}/test.zip")
def test(services: AppServices, id: RunId, command: _CommandQuery = "", allow_tool: _AllowedQuery = ()) -> Response:  # noqa: PT028
    """Download a run as a regression test.

    The zip file has the run's tape, and a suite with one case for it. The suite's comments say what it still needs.
    """
    try:
        words = shlex.split(command)
    except ValueError:
        raise PlayheadError("the command has an open quote, or ends in a backslash. Write it as in a shell.") from None
    saved = SavedTest(services, read_run(services.database(), id))
    return zip_response(*saved.build_zip(words, allow_tool))


@routes.unlisted("GET", "/saved-test/download")
def download(
    services: AppServices, run: _RunQuery, command: _CommandQuery = "", allow_tool: _AllowedQuery = ()
) -> Response:
    """Answer the page's form. Unlike the API's route, this shows an error as a page."""
    command = command.replace("\r\n", "\n")  # a browser sends each line break that way
    return test(services, run, command, allow_tool)
