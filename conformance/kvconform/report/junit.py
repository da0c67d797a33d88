"""`junit.xml`: the summary, a test for each rule, and one for each case that was replayed."""

from pathlib import Path
from xml.etree import ElementTree

from kvconform.cases import files
from kvconform.report.summary import Summary
from kvconform.report.text import describe_finding, in_detail, printable, summarise
from kvconform.results.report import Finding, Report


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
    summary = Summary.of(report)
    test = _add(suite, "testcase", classname="kvconform", name="summary")
    _add(test, "system-out", summarise(report, in_full=()))
    for rule in dict.fromkeys([*(finding.rule for finding in summary.findings), *report.rules]):
        test = _add(suite, "testcase", classname="kvconform.rules", name=rule)
        _add_findings(test, [finding for finding in summary.findings if finding.rule == rule])
        if (state := report.rules.get(rule)) == "not exercised":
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
    if topics := summary.scope["Not checked"]:
        test = _add(suite, "testcase", classname="kvconform", name="not checked")
        _add(test, "skipped", in_detail(topics), message="; ".join(t.phrase for t in topics))
    if report.against:
        test = _add(suite, "testcase", classname="kvconform", name="no worse than the base")
        if regressions := report.worse_than_base:
            _add(test, "failure", "\n".join(regressions), message=regressions[0])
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
