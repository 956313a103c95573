"""`@pytest.mark.playhead`. pytest loads this in every run, so the rest is imported only for a marked test."""

from collections.abc import Generator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from playhead.evals.suites.taped_test import Session, TapedTest

_MARKER = (
    "playhead(tape=None, *, ignore=(), mocks=None, via=(), allow_tools=(), allow_network=False, "
    "allow_unverified=False): answer the test's calls from a tape"
)


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--playhead-record", action="store_true", help="Record the marked tests' tapes, with live calls.")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", _MARKER)
    config.pluginmanager.register(_Tapes())


class _Tapes:
    def __init__(self) -> None:
        self._session: Session | None = None
        self._test: TapedTest | None = None

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        """Ahead of every fixture, since one may make the client."""
        if not (mark := item.get_closest_marker("playhead")):
            return
        from playhead.evals.suites.taped_test import Session, TapedTest
        from playhead.schemas.errors import PlayheadError

        if not self._session:
            self._session = Session()
            item.config.add_cleanup(self._session.close)
        try:
            test = TapedTest(
                item.path, item.nodeid, item.config.getoption("playhead_record"), *mark.args, **mark.kwargs
            )
            test.begin(self._session)
        except (PlayheadError, TypeError) as error:
            usage = f". The mark is {_MARKER.partition(':')[0]}" * isinstance(error, TypeError)
            raise pytest.fail.Exception(f"playhead: {error}{usage}", pytrace=False) from None
        self._test = test
        item.add_report_section("setup", "playhead", "\n".join(test.warnings))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, Any, Any]:
        if not (test := self._test):
            return (yield)
        try:
            result = yield
        except Exception:
            if explained := test.first_miss():  # the SDK's traceback would bury it
                item.add_report_section("call", "playhead", explained)
            raise
        _fail_on(test.judge())
        return result

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        """A unittest case and a subtest fail without an exception."""
        if self._test and not report.passed:
            self._test.has_failed = True

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self) -> Generator[None, Any, Any]:
        test, self._test = self._test, None
        if not test:
            return (yield)
        try:
            result = yield
        except BaseException:
            test.has_failed = True
            raise
        finally:
            problem = test.end()
        _fail_on(problem)
        return result

    def pytest_sessionfinish(self) -> None:
        """After Ctrl-C, a test gets no teardown."""
        if test := self._test:
            test.has_failed = True
            test.end()


def _fail_on(problem: str | None) -> None:
    if problem:
        pytest.fail(f"playhead: {problem}", pytrace=False)
