"""A suite's report as JUnit XML."""

import re
from pathlib import Path
from xml.etree import ElementTree

from playhead.evals.suites.runner import CaseResult, SuiteReport
from playhead.replay.matching.misses import IN_A_SUITE, explain_miss

_NOT_IN_XML = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")
_ELEMENTS = {"failed": "failure", "inconclusive": "error", "error": "error"}  # CI takes `skipped` for green


def junit_of(report: SuiteReport) -> bytes:
    name, counts = _text(Path(report.suite).stem), report.counts
    totals = {
        "name": name,
        "tests": str(len(report.cases)),
        "failures": str(counts["failed"]),
        "errors": str(counts["inconclusive"] + counts["error"]),
        "time": f"{sum(case.seconds for case in report.cases):.3f}",
    }
    suite = ElementTree.SubElement(root := ElementTree.Element("testsuites", totals), "testsuite", totals, skipped="0")
    for case in report.cases:
        element = ElementTree.SubElement(
            suite, "testcase", name=_text(case.name), classname=name, time=f"{case.seconds:.3f}"
        )
        if kind := _ELEMENTS.get(case.result):
            ElementTree.SubElement(element, kind, message=_text(case.failures[0]), type=case.result).text = _text(
                details_of(case)
            )
        for stream, said in (("system-out", case.stdout), ("system-err", case.stderr)):
            if said:
                ElementTree.SubElement(element, stream).text = _text(said)
    ElementTree.indent(root)
    written: bytes = ElementTree.tostring(root, "utf-8", xml_declaration=True)
    return written + b"\n"


def details_of(case: CaseResult) -> str:
    misses = case.replay.misses[:1] if case.replay else []
    others = [text for text in case.failures if not (misses and case.replay and text == case.replay.reason)]
    return "\n".join([*(explain_miss(miss, IN_A_SUITE) for miss in misses), *others])


def _text(text: str) -> str:
    return _NOT_IN_XML.sub(lambda found: ascii(found[0])[1:-1], text)
