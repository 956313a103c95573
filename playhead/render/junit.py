"""A suite's results as JUnit XML, and the explanation of a failed case that the terminal shows too."""

import re
from pathlib import Path
from xml.etree import ElementTree

from playhead.evals.suites.runner import CaseResult, SuiteReport
from playhead.replay.matching.misses import SUITE_HINTS, explain_miss

_ILLEGAL_IN_XML = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")
# An inconclusive case is an error and not `skipped`, because CI systems show skipped tests as green.
_PROBLEM_ELEMENTS = {"failed": "failure", "inconclusive": "error", "error": "error"}


def format_junit(report: SuiteReport) -> bytes:
    """Return the XML document for a suite's report."""
    suite_name = _escape(Path(report.suite).stem)
    totals = {
        "name": suite_name,
        "tests": str(len(report.cases)),
        "failures": str(report.counts["failed"]),
        "errors": str(report.counts["inconclusive"] + report.counts["error"]),
        "time": f"{sum(case.seconds for case in report.cases):.3f}",
    }
    root = ElementTree.Element("testsuites", totals)
    suite = ElementTree.SubElement(root, "testsuite", totals, skipped="0")
    suite.extend([_case_element(case, suite_name) for case in report.cases])
    ElementTree.indent(root)
    document: bytes = ElementTree.tostring(root, "utf-8", xml_declaration=True)
    return document + b"\n"


def _case_element(case: CaseResult, suite_name: str) -> ElementTree.Element:
    element = ElementTree.Element("testcase", name=_escape(case.name), classname=suite_name, time=f"{case.seconds:.3f}")
    if tag := _PROBLEM_ELEMENTS.get(case.result):
        problem = ElementTree.SubElement(element, tag, message=_escape(case.failures[0]), type=case.result)
        problem.text = _escape(explain_failures(case))
    if case.stdout:
        ElementTree.SubElement(element, "system-out").text = _escape(case.stdout)
    if case.stderr:
        ElementTree.SubElement(element, "system-err").text = _escape(case.stderr)
    return element


def explain_failures(case: CaseResult) -> str:
    """List why a case did not pass. A miss is explained in full, in place of the replay's one-line reason."""
    if case.replay is None or not case.replay.misses:
        return "\n".join(case.failures)
    others = [failure for failure in case.failures if failure != case.replay.reason]
    return "\n".join([explain_miss(case.replay.misses[0], SUITE_HINTS), *others])


def _escape(text: str) -> str:
    """Write each character that XML does not allow as a Python escape, such as `\\x1b`."""
    return _ILLEGAL_IN_XML.sub(lambda match: ascii(match[0]).strip("'"), text)
