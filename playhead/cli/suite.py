"""`playhead test`: run a suite of regression tests."""

import itertools
import os
import signal
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from playhead.cli.options import MODEL_HELP, JobsOption, ReportFileOption, SettingsFlags
from playhead.cli.outputs import check_outputs, write_file, write_report
from playhead.render.terminal import print_result, print_warning
from playhead.schemas.errors import PlayheadError

if TYPE_CHECKING:
    from playhead.evals.suites.runner import CaseResult, SuiteReport

_MAX_DEFAULT_JOBS = 8
_STDERR_LINES = 3

_JUNIT_HELP = "Write the results to this file, as JUnit XML. An inconclusive case is an error there."
_UPDATE_HELP = (
    "Record failing cases and missing tapes again, with live model calls. A tape is replaced only by one that passes "
    "its checks."
)
_KEYWORD_HELP = "Run only the cases whose name or tape contains this text."


def run_suite(
    suite: Annotated[Path, typer.Argument(metavar="SUITE", help="A TOML file that lists tapes and their checks.")],
    junit: Annotated[Path | None, typer.Option(metavar="FILE", help=_JUNIT_HELP)] = None,
    model: Annotated[
        str | None, typer.Option(metavar="M", help=f"Run the cases live on this model. {MODEL_HELP}")
    ] = None,
    update: Annotated[bool, typer.Option("--update", help=_UPDATE_HELP)] = False,
    keyword: Annotated[str, typer.Option("-k", metavar="TEXT", help=_KEYWORD_HELP)] = "",
    jobs: JobsOption = None,
    report: ReportFileOption = None,
    *,
    settings: SettingsFlags,
) -> None:
    """Replay a suite of tapes offline, as regression tests.

    A case passes if its replay is the same as its tape, every check holds and every mock fired. Each case runs in its
    own process, as many at a time as there are cores, up to 8, unless you give --jobs.

    Exits with 2 if a case could not start, else with 1 if any fails, else with 3 if any is inconclusive, and otherwise
    with 0.
    """
    from playhead.evals.suites.file import load_cases
    from playhead.evals.suites.runner import SuiteRunner
    from playhead.render.junit import format_junit

    if model and update:
        raise PlayheadError("--update records what your agent's own model does, so it takes no --model. Leave one out.")
    all_cases = load_cases(suite)
    cases = [case for case in all_cases if keyword.lower() in f"{case.name} {case.tape}".lower()]
    if not cases:
        raise PlayheadError(f"no case of {suite} has '{keyword}' in its name or tape. Check -k.")
    tapes = [suite.parent / case.tape for case in all_cases]
    check_outputs({"--junit": junit, "--report": report}, [suite, *tapes])

    # Cases run in other folders, so they are told of the settings file in this one.
    local_settings = Path("playhead.toml")
    context = settings.replay_context(local_settings if local_settings.exists() else None)
    runner = SuiteRunner(suite, all_cases, context, model, update)
    runner.check_runnable(cases)

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # as for Ctrl-C, so that running cases are ended too
    default_jobs = min(os.cpu_count() or 1, _MAX_DEFAULT_JOBS)
    results = runner.run(cases, jobs or default_jobs, _print_case)
    _print_summary(results)
    write_report(report, results)
    if junit:
        write_file(junit, format_junit(results))
    raise typer.Exit(results.exit_status)


def _print_case(case: "CaseResult") -> None:
    from playhead.analysis.formatting import format_duration
    from playhead.render.junit import explain_failures
    from playhead.render.replay_text import sandbox_fields

    status = case.result.upper() if case.failures else case.result
    print_result(f"{status:<7} {case.name} ({format_duration(case.seconds * 1000)})")
    if case.replay:
        for _, text in sandbox_fields(case.replay):
            print_result(" " * 8 + text)
    if not case.failures:
        return
    lines = [explain_failures(case)]
    # After a miss, stderr only has the SDK's traceback for it.
    has_unexplained_crash = case.replay is None or (case.replay.exit_code and not case.replay.misses)
    if has_unexplained_crash:
        lines += [f"stderr: {line[:300]}" for line in case.stderr.strip().splitlines()[-_STDERR_LINES:]]
    print_result(textwrap.indent("\n".join(lines), " " * 8))


def _print_summary(results: "SuiteReport") -> None:
    from playhead.analysis.formatting import format_count

    warnings = itertools.chain.from_iterable(case.warnings for case in results.cases)
    for warning in dict.fromkeys(warnings):
        print_warning(warning)
    words = {"error": "could not start"}
    counts = [f"{count} {words.get(status, status)}" for status, count in results.counts.items() if count]
    print_result(f"\n{format_count(len(results.cases), 'case')}: {', '.join(counts)}")
