"""Runs a pytest test a second time, as if its first run had not happened.

pytest has no public interface for that, so every use of its private names is kept in this module.
"""

from collections.abc import Callable
from typing import Any

import pytest
from _pytest.runner import call_and_report, runtestprotocol


def run_again_if(is_needed: Callable[[], bool], item: pytest.Item, nextitem: pytest.Item | None) -> None:
    """Run a test, and ask `is_needed` before its teardown. If so, run the test again, and report only that run."""
    hooks = item.ihook
    hooks.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
    new_fixtures = _FixtureLog()
    item.config.pluginmanager.register(new_fixtures)
    try:
        reports = [call_and_report(item, "setup", log=False)]
        if reports[0].passed:
            reports.append(call_and_report(item, "call", log=False))
    finally:
        item.config.pluginmanager.unregister(new_fixtures)

    if is_needed():
        _undo_first_run(item, new_fixtures)
        runtestprotocol(item, nextitem=nextitem)
    else:
        for report in reports:
            hooks.pytest_runtest_logreport(report=report)
        if item.session.shouldfail or item.session.shouldstop:
            nextitem = None
        call_and_report(item, "teardown", nextitem=nextitem)
        _release_fixture_values(item)
    hooks.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)


class _FixtureLog:
    """A plugin that notes each fixture that is set up."""

    def __init__(self) -> None:
        self.entries: list[tuple[pytest.FixtureDef[Any], Any]] = []

    @pytest.hookimpl(tryfirst=True)
    def pytest_fixture_setup(self, fixturedef: pytest.FixtureDef[Any], request: Any) -> None:
        self.entries.append((fixturedef, request))


def _undo_first_run(item: Any, new_fixtures: _FixtureLog) -> None:
    """Tear down the test, and the fixtures of any scope that it set up. Their calls belong on its tape too."""

    def finish_fixtures() -> None:
        for fixture, request in reversed(new_fixtures.entries):
            fixture.finish(request)

    # As the item's first finalizer, this runs last, while the tape still answers.
    setup_stack = item.session._setupstate.stack
    if item in setup_stack:
        setup_stack[item][0].insert(0, finish_fixtures)
    # With its parent as the next item, the fixtures of earlier tests stay.
    teardown = call_and_report(item, "teardown", log=False, nextitem=item.parent)
    if teardown.failed:
        item.ihook.pytest_runtest_logreport(report=teardown)

    _release_fixture_values(item)
    item._report_sections.clear()
    if vars(item).pop("_instance", None) is not None:  # a method gets a new instance of its class
        item._obj = None


def _release_fixture_values(item: Any) -> None:
    """Do as pytest does after a test. It then requests the fixtures afresh if the test runs again."""
    if hasattr(item, "_request"):
        item._request = False
        item.funcargs = None
