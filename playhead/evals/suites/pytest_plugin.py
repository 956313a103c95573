"""The pytest plugin behind `@pytest.mark.playhead`, which answers a test's calls from a tape.

pytest loads this module in every run, so the rest of Playhead is imported only when a marked test starts.
"""

import contextlib
import os
from collections.abc import Generator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from playhead.evals.suites.process_redirect import HttpxRerouter
    from playhead.evals.suites.taped_test import RecordMode, SharedTestResources, TapedTest

_MARK_SIGNATURE = (
    "playhead(tape=None, *, ignore=(), ignore_paths=(), mocks=None, via=(), allow_tools=(), allow_network=False, "
    "allow_unverified=False)"
)
# An attribute of a report, because xdist sends reports from its workers to the process that prints.
_SUMMARY_ATTRIBUTE = "playhead_tape_summary"


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("playhead")
    group.addoption(
        "--playhead-update",
        action="store_true",
        help="Record the tapes that are missing or whose test fails, with live calls, and show which answers changed.",
    )
    group.addoption("--playhead-record", action="store_true", help="Record all marked tests' tapes, with live calls.")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", f"{_MARK_SIGNATURE}: answer the test's calls from a tape")
    config.pluginmanager.register(_TapePlugin(_choose_mode(config)))


def _choose_mode(config: pytest.Config) -> "RecordMode":
    """Return which tapes to record. A flag takes precedence over PLAYHEAD_RECORD."""
    records_all = config.getoption("playhead_record")
    updates = config.getoption("playhead_update")
    if records_all and updates:
        raise pytest.UsageError("--playhead-record records all tapes, and --playhead-update only some. Leave one out.")
    if records_all:
        return "all"
    if updates:
        return "update"
    if not os.environ.get("PLAYHEAD_RECORD"):
        return "none"

    from playhead.evals.suites.taped_test import read_record_mode
    from playhead.schemas.errors import PlayheadError

    try:
        return read_record_mode(os.environ)
    except PlayheadError as error:
        raise pytest.UsageError(str(error)) from None


class _TapePlugin:
    """Takes each marked test through its replay or recording, and leaves the other tests alone."""

    def __init__(self, mode: "RecordMode") -> None:
        self._mode = mode
        self._resources: SharedTestResources | None = None
        self._rerouter: HttpxRerouter | None = None
        self._test: TapedTest | None = None
        self._redirection = contextlib.ExitStack()
        self._is_second_run = False
        self._is_in_test_body = False
        self._tape_summary: str | None = None
        self._all_summaries: list[str] = []

    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item | None) -> bool | None:
        """In the mode `update`, replay a test, and run it again to record it if that fails."""
        if self._mode != "update" or not item.get_closest_marker("playhead") or item.config.getoption("setuponly"):
            return None
        from playhead.evals.suites.pytest_rerun import run_again_if

        try:
            run_again_if(self._decide_to_record, item, nextitem)
        finally:
            self._is_second_run = False
        return True

    def _decide_to_record(self) -> bool:
        self._is_second_run = bool(self._test and self._test.has_failed and self._test.can_be_updated())
        return self._is_second_run

    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        """Start the proxy before any fixture runs, because a fixture may create the client."""
        mark = item.get_closest_marker("playhead")
        if mark is None:
            return
        from playhead.evals.suites.process_redirect import HttpxRerouter, redirect_process
        from playhead.evals.suites.taped_test import SharedTestResources, TapedTest
        from playhead.schemas.errors import PlayheadError

        if self._resources is None or self._rerouter is None:
            self._resources = SharedTestResources()
            self._rerouter = HttpxRerouter()
            item.config.add_cleanup(self._resources.close)
        mode = "all" if self._is_second_run else self._mode
        try:
            test = TapedTest(item.path, item.nodeid, mode, "pytest", *mark.args, **mark.kwargs)
            test.start(self._resources)
        except PlayheadError as error:
            raise _failure(str(error)) from None
        except TypeError as error:
            raise _failure(f"{error}. The mark is {_MARK_SIGNATURE}") from None
        self._test = test
        self._redirection.enter_context(redirect_process(test, self._rerouter))
        item.add_report_section("setup", "playhead", "\n".join(test.warnings))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self) -> Generator[None, Any, Any]:
        """Fail a test whose replay went wrong, even if the test's own code swallowed the error."""
        test = self._test
        if test is None:
            return (yield)
        self._is_in_test_body = True
        try:
            result = yield
        finally:
            self._is_in_test_body = False
        if problem := test.judge():
            raise _failure(problem)
        return result

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        """Notice a failure, even of a unittest case or a subtest, which raises no exception. Show its real cause."""
        report = yield
        if self._tape_summary:
            setattr(report, _SUMMARY_ATTRIBUTE, self._tape_summary)
            self._tape_summary = None
        test = self._test
        if test is None or report.passed:
            return report

        if not report.failed:  # skipped, or expected to fail
            test.is_skipped = True
            return report
        test.has_failed = True
        if self._is_in_test_body and test.can_be_updated():
            # pytest shows a subtest's report at once, but only the second run is to count.
            report.outcome = "skipped"
            report.longrepr = (str(item.path), 0, "playhead: its tape is recorded again")
        elif refusal := test.explain_first_refusal():
            _show_refusal(refusal, item, report)
        return report

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self) -> Generator[None, Any, Any]:
        """Stop the proxy after the fixtures have been torn down."""
        test = self._test
        if test is None:
            return (yield)
        try:
            result = yield
        except BaseException:
            test.has_failed = True
            raise
        finally:
            problem = self._finish(test)
        if problem:
            raise _failure(problem)
        return result

    def _finish(self, test: "TapedTest") -> str | None:
        self._test = None
        self._redirection.close()
        problem = test.finish()
        self._tape_summary = test.tape_summary
        return problem

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if summary := getattr(report, _SUMMARY_ATTRIBUTE, None):
            self._all_summaries.append(summary)

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        """List the tapes that were recorded, and how their answers changed."""
        if not self._all_summaries:
            return
        terminalreporter.section("playhead tapes")
        for summary in sorted(self._all_summaries):
            terminalreporter.write_line(summary)

    def pytest_sessionfinish(self) -> None:
        """Clean up after Ctrl-C, which skips the test's teardown."""
        if self._test:
            self._test.has_failed = True
            self._finish(self._test)


def _show_refusal(refusal: str, item: pytest.Item, report: pytest.TestReport) -> None:
    """Put what the replay refused in the place of the traceback that it led to, which is mostly the SDK's."""
    if item.config.getoption("fulltrace"):
        report.sections.append(("playhead", refusal))
        return
    try:
        raise _failure(refusal)
    except pytest.fail.Exception:
        report.longrepr = item.repr_failure(pytest.ExceptionInfo.from_current())


def _failure(problem: str) -> BaseException:
    return pytest.fail.Exception(f"playhead: {problem}", pytrace=False)
