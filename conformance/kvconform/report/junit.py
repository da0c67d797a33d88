"""`junit.xml`: a test for each case that was replayed, and one for each rule."""

from pathlib import Path
from xml.etree import ElementTree

from kvconform.cases import files
from kvconform.report.scope import not_checked
from kvconform.report.text import describe_finding, printable, what_has_changed
from kvconform.results.report import Finding, Report, by_cause


def _add(
    parent: ElementTree.Element, tag: str, text: str = "", **attributes: str
) -> ElementTree.Element:
    # XML 1.0 has no way to write most control characters.
    element = ElementTree.SubElement(parent, tag, {k: printable(v) for k, v in attributes.items()})
    element.text = printable(text)
    return element


def _add_findings(test: ElementTree.Element, findings: list[Finding]) -> None:
    if failures := [finding for finding in findings if finding.fails]:
        text = "\n\n".join(map(describe_finding, failures))
        _add(test, "failure", text, message=failures[0].message, type=failures[0].consequence)
    if others := [finding for finding in findings if not finding.fails]:
        _add(test, "system-out", "\n\n".join(map(describe_finding, others)))


def render(report: Report) -> str:
    root = ElementTree.Element("testsuites")
    suite = _add(root, "testsuite", name=f"kvconform: {report.title}")
    for rule, state in report.rules.items():
        test = _add(suite, "testcase", classname="kvconform.rules", name=rule)
        _add_findings(test, by_cause(f for f in report.findings if f.rule == rule))
        if state == "not exercised":
            _add(test, "skipped", message=state)
    for case in report.cases:
        test = _add(
            suite, "testcase", classname="kvconform.cases", name=files.name_of(Path(case.file))
        )
        outcomes = {"fail": "failure", "inconclusive": "error", "skipped": "skipped"}
        if tag := "skipped" if case.baselined else outcomes.get(case.verdict):
            _add(test, tag, message=case.reason or case.verdict)
    test = _add(suite, "testcase", classname="kvconform", name="conclusive")
    if report.inconclusive:
        _add(test, "error", "\n".join(report.inconclusive), message="inconclusive")
    if sentences := [*report.reasons("left out"), *not_checked(report)]:
        test = _add(suite, "testcase", classname="kvconform", name="not checked")
        _add(test, "skipped", "\n".join(sentences), message=sentences[0])
    if report.against:
        test = _add(suite, "testcase", classname="kvconform", name="no worse than the base")
        if regressions := report.worse_than_base:
            _add(test, "failure", "\n".join(regressions), message=regressions[0])
        _add(test, "system-out", "\n".join(what_has_changed(report)))
    counts = {
        "tests": "testcase",
        "failures": "*/failure",
        "errors": "*/error",
        "skipped": "*/skipped",
    }
    suite.attrib |= {name: str(len(suite.findall(path))) for name, path in counts.items()}
    for element in (suite, *suite):  # strict readers want it, and a rule has no time of its own
        element.set("time", "0")
    ElementTree.indent(root)
    return ElementTree.tostring(root, encoding="unicode", xml_declaration=True) + "\n"
