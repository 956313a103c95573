"""The pytest plugin behind `@pytest.mark.playhead`, which answers a test's calls from a tape.

pytest loads this module in every run, so the rest of Playhead is imported only when a marked test starts.
"""

from collections.abc import Generator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from playhead.evals.suites.taped_test import SharedTestResources, TapedTest

_MARK_SIGNATURE = (
    "playhead(tape=None, *, ignore=(), mocks=None, via=(), allow_tools=(), allow_network=False, allow_unverified=False)"
)


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--playhead-record", action="store_true", help="Record the marked tests' tapes, with live calls.")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", f"{_MARK_SIGNATURE}: answer the test's calls from a tape")
    config.pluginmanager.register(_TapePlugin())


class _TapePlugin:
    """Takes each marked test through its replay or recording, and leaves the other tests alone."""

    def __init__(self) -> None:
        self._resources: SharedTestResources | None = None
        self._test: TapedTest | None = None

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        """Start the proxy before any fixture runs, because a fixture may create the client."""
        mark = item.get_closest_marker("playhead")
        if mark is None:
            return
        from playhead.evals.suites.taped_test import SharedTestResources, TapedTest
        from playhead.schemas.errors import PlayheadError

        if self._resources is None:
            self._resources = SharedTestResources()
            item.config.add_cleanup(self._resources.close)
        is_recording = item.config.getoption("playhead_record")
        try:
            test = TapedTest(item.path, item.nodeid, is_recording, *mark.args, **mark.kwargs)
            test.start(self._resources)
        except PlayheadError as error:
            raise _failure(str(error)) from None
        except TypeError as error:
            raise _failure(f"{error}. The mark is {_MARK_SIGNATURE}") from None
        self._test = test
        item.add_report_section("setup", "playhead", "\n".join(test.warnings))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, Any, Any]:
        """Fail a test whose replay went wrong, even if the test's own code swallowed the error."""
        test = self._test
        if test is None:
            return (yield)
        try:
            result = yield
        except Exception:
            # Give the explanation a section of its own, or the SDK's traceback would bury it.
            if refusal := test.explain_first_refusal():
                item.add_report_section("call", "playhead", refusal)
            raise
        if problem := test.judge():
            raise _failure(problem)
        return result

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        """Notice the failure of a unittest case or a subtest, which raises no exception."""
        if self._test and not report.passed:
            self._test.has_failed = True

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self) -> Generator[None, Any, Any]:
        """Stop the proxy after the fixtures have been torn down."""
        test = self._test
        self._test = None
        if test is None:
            return (yield)
        try:
            result = yield
        except BaseException:
            test.has_failed = True
            raise
        finally:
            problem = test.finish()
        if problem:
            raise _failure(problem)
        return result

    def pytest_sessionfinish(self) -> None:
        """Clean up after Ctrl-C, which skips the test's teardown."""
        if self._test:
            self._test.has_failed = True
            self._test.finish()


def _failure(problem: str) -> BaseException:
    return pytest.fail.Exception(f"playhead: {problem}", pytrace=False)
