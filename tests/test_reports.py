"""The forms of the report, with a case whose title and names are hostile."""

import contextlib
import html
import json
import os
import pty
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import get_args
from urllib.parse import unquote, urlparse
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

from kvconform.cases import files
from kvconform.cases.format import Case
from kvconform.config.settings import Settings
from kvconform.report import folder, perfetto
from kvconform.report.text import summarise
from kvconform.results.report import CaseResult, Cause, Report, by_cause, left_out, unexcused
from kvconform.rules.checker import Consequence
from kvconform.runner.session import Session
from kvconform_reference.faulty import VARIANTS

NAME = "<img src=x onerror=alert(1)>"
TITLE = "</svg><script>alert(1)</script> ]]> \x1b[2J\x00\n```\n# Owned [link](http://example.org)"
# Once the page is laid out, the script puts what it measured in place of the page.
MEASURE = """<script>
const all = selector => [...document.querySelectorAll(selector)];
all("details").forEach(details => details.open = true);
const right = element => element.getBoundingClientRect().right;
document.body.textContent = JSON.stringify({
  foreign: all("img, script").length - 1,
  lanes: all(".longer .lane").map(lane => lane.textContent),
  conflicts: all(".focus g.conflict text").map(text => text.textContent),
  launches: all(".focus g.leads text").map(text => text.textContent),
  owners: all(".longer .owner").map(text => text.textContent),
  arrows: all("path.arrow").filter(path => path.getTotalLength() > 0).length,
  overflowing: all("svg g").filter(g => right(g.children[2]) > right(g.children[1])).length,
  scrolls: document.documentElement.scrollWidth > innerWidth,
});
</script>"""
FOLLOW = """<script>
const findings = [...document.querySelectorAll(".finding")];
document.body.textContent = JSON.stringify(findings.map(section => {
  return {
    rule: section.querySelector(".rule").textContent,
    consequence: section.querySelector(".consequence").textContent,
    subject: section.querySelector("td").textContent,
    links: [...section.querySelectorAll(".files a")].map(a => a.href),
    replay: section.querySelector(".replay").textContent,
  };
}));
</script>"""

FIRST_SCREEN = """<script>
const shown = [...document.querySelectorAll("h1, #next, summary, #inconclusive a")].filter(
  e => e.checkVisibility() && e.getBoundingClientRect().bottom <= innerHeight);
document.body.textContent = JSON.stringify(shown.map(e => e.innerText.replace(/\\s+/g, " ")));
</script>"""


@pytest.fixture(scope="module")
def out(supervisor, tmp_path_factory):
    """A store of the first request's block is still held when a second one overwrites it."""
    out = tmp_path_factory.mktemp("out")
    text = (files.CONTROLS / "reuse-behind-held-store.yaml").read_text()
    (out / "case.yaml").write_text(re.sub(r"(?<=job: )A", f"'{NAME}'", text))
    case = Case.model_validate(files.load(out / "case.yaml").to_data() | {"title": TITLE})
    session = Session(Settings(subject=case.known_failures[0].subject, out=out), supervisor)
    unlisted = case.model_copy(update={"known_failures": ()})
    session.run_case(out / f"{NAME}.yaml", unlisted, optional=False)
    folder.write(session.report, out)
    return out


needs_chromium = pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")


def in_browser(out, script, profile):
    page = (out / "report.html").read_text()
    assert not re.search(r"<(link|script|img|iframe)|url\([^#]", page)
    (out / "measured.html").write_text(re.sub("<meta http-equiv.*>", "", page) + script)
    browser = ["chromium", "--headless", "--no-sandbox", "--disable-gpu", "--no-first-run"]
    offline = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
    options = [f"--user-data-dir={profile}", "--window-size=1366,768", "--dump-dom"]
    command = [*browser, *offline, *options, (out / "measured.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    return json.loads(html.unescape(re.search("<body>(.*)</body>", dom, re.DOTALL)[1]))


@needs_chromium
@pytest.mark.slow
def test_a_moved_page_of_ten_findings_leads_to_each_case_and_stays_whole(
    supervisor, kvconform, user_folder, monkeypatch
):
    report, before = Report(), user_folder / "before"
    for name, variant in VARIANTS.items():
        if variant.device == "sim" and len(by_cause(report.findings)) < 10:
            chosen = {"suite": variant.suite, "search": "walker", "examples": 6, "watchdog": 45}
            session = Session(
                Settings(subject=f"reference:{name}", out=before, **chosen), supervisor
            )
            session.search(variant.suite)
            report.absorb(
                session.report.model_copy(update={"findings": session.report.findings[:1]})
            )
    folder.write(report, before)
    moved = before.rename(user_folder / "moved here")
    seen = in_browser(moved, FOLLOW, user_folder / "profile")
    assert len(seen) == 10 and len({finding["subject"] for finding in seen}) == 10
    order = [get_args(Consequence).index(finding["consequence"]) for finding in seen]
    assert order == sorted(order)
    contents = {path: path.read_bytes() for path in moved.rglob("*") if path.is_file()}
    monkeypatch.chdir(moved)
    for finding in seen:
        assert [Path(unquote(urlparse(link).path)) in contents for link in finding["links"]] == [
            True
        ] * 3
        assert "--watchdog 45" in finding["replay"]
        run = kvconform(*shlex.split(finding["replay"])[1:])
        assert (run.status, f"FAIL {finding['rule']}" in run.stdout) == (1, True)
    assert all(path.read_bytes() == data for path, data in contents.items())


def test_a_passing_page_says_what_was_left_out(kvconform):
    run = kvconform("run", "--suite=stores", "--shard=1/3", "--examples=2")
    page = (run.out / "report.html").read_text()
    assert run.status == 0
    for words in ("the other shards, 2/3, 3/3", "lifecycle, queue, ring", "skipped"):
        assert words in page and words in " ".join(run.stdout.split())


@needs_chromium
def test_the_page_shows_the_race_in_a_browser_and_runs_nothing(out, tmp_path):
    seen = in_browser(out, MEASURE, tmp_path)
    assert (seen["foreign"], seen["overflowing"], seen["scrolls"]) == (0, 0, False)
    assert {"scheduler", "thread engine", "the compute stream", "stream 2"} <= set(seen["lanes"])
    assert sorted(text.split()[0] for text in seen["conflicts"]) == ["store", "the"]
    assert [text.split()[0] for text in seen["launches"]] == ["launch", "launch"]
    assert NAME in seen["owners"] and seen["owners"][-1] == "B"
    assert seen["arrows"] > 0


def test_each_wait_in_the_trace_comes_after_its_record(out):
    [path] = (out / "traces").iterdir()
    events = json.loads(path.read_text())["traceEvents"]
    slices = {(e["tid"], e["ts"]): e["name"] for e in events if e["ph"] == "X"}
    starts = {e["id"]: e for e in events if e["ph"] == "s"}
    ends = [e for e in events if e["ph"] == "f"]
    assert len(ends) == len(starts) > 0
    for end in ends:
        start = starts[end["id"]]
        assert start["ts"] < end["ts"]
        assert [slices[e["tid"], e["ts"]] for e in (start, end)] == ["record", "wait"]
    assert sum(mark.conflicts for mark in perfetto.loads(path.read_text()).marks) == 2


def test_junit_is_well_formed_and_counts_the_failures(out):
    [suite] = ElementTree.parse(out / "junit.xml").getroot()
    failed = [test.get("name") for test in suite if test.find("failure") is not None]
    assert failed == ["source-kept-until-read", str(out / f"{NAME}.yaml")]
    assert (suite.get("failures"), suite.get("tests")) == ("2", str(len(suite)))
    assert NAME in suite.find("*/failure").text


def test_the_summary_keeps_what_the_case_says_inside_a_fence(out):
    rendered = MarkdownIt("commonmark").render((out / "summary.md").read_text())
    assert html.escape(NAME) in rendered
    assert set(re.findall(r"<(\w+)", rendered)) == {
        *["h2", "h3", "p", "pre", "code", "details", "summary"]
    }
    assert "\x1b" not in rendered


def test_an_issue_keeps_names_as_text_and_its_case_replays(out, kvconform, user_folder):
    [path] = (out / "issues").iterdir()
    tokens = MarkdownIt("commonmark").parse(text := path.read_text())
    assert "on a simulator" in text and "Delay the copies from the GPU to the host" in text
    inline = [child for token in tokens for child in token.children or ()]
    assert {token.type for token in inline if NAME in token.content} == {"code_inline"}
    assert not any(token.type.startswith(("html", "link")) for token in (*tokens, *inline))
    case, command = [token.content for token in tokens if token.type == "fence"][-2:]
    (user_folder / f"{path.stem}.yaml").write_text(case)
    replayed = kvconform(*shlex.split(command)[1:])
    assert (replayed.status, replayed.report["findings"][0]["rule"]) == (
        1,
        "source-kept-until-read",
    )
    assert "hooks to check: `request_finished`, `handle_preemptions`" in replayed.stdout


@pytest.fixture
def crowded(out, tmp_path):
    """Writes a report with 30 known corruptions, and a finding for each set of changes."""
    shutil.copytree(out, copy := tmp_path / "out")
    report = Report.read(out / "report.json")
    [model] = report.findings

    def write(known, *changes, **fields):
        many = [{"where": f"a.py:f{n}", "message": "old " * 50, **known} for n in range(30)]
        report.findings = [model.model_copy(update=change) for change in (*many, *changes)]
        folder.write(written := report.model_copy(update=fields), copy)
        return written, copy

    return write


NEW_HANG = {"rule": "eventually-completes", "consequence": "hang", "message": "a new hang"}
NEW_CRASH = {"rule": "lookup-shape", "consequence": "crash", "message": "a new crash"}
KNOWN_BUG = {"cause": Cause(title="an old race", consequence="Wrong output.", workaround="--flag")}
ON_THE_BASE = {"baselined": True, "preexisting": True}
TRACEBACK = 'an error in the harness:\n  File "a.py", line 1, in f\n    g()\nKeyError: 1'


def test_every_form_has_the_new_findings_first_and_the_worst_of_them_first(crowded):
    report, written = crowded(KNOWN_BUG, NEW_HANG, NEW_CRASH)
    forms = [(written / name).read_text() for name in ("report.html", "summary.md", "junit.xml")]
    for text in (summarise(report), *forms):
        parts = ("2 new failures (1 crash, 1 hang)", "Next:", "a new crash", "a new hang")
        places = [text.index(part) for part in (*parts, "an old race")]
        assert places == sorted(places)
    assert summarise(report).count("replay: ") == 2
    assert summarise(report).count("workaround: add --flag") == 1
    assert summarise(report).count("an old race (the same bug as finding 3)") == 29
    assert summarise(report, verbose=True).count("replay: ") == 32


def test_a_finding_that_the_base_lacks_is_new_even_if_it_looks_like_a_known_bug(crowded):
    report, _ = crowded(ON_THE_BASE, NEW_CRASH | KNOWN_BUG | {"new": True})
    assert summarise(report).startswith("FAIL: The run found 1 new failure (1 crash).")


def test_the_summary_of_a_pass_is_short_however_much_is_known_and_fixed(crowded):
    cases = [
        CaseResult(file=f"{n}.yaml", verdict="pass", fails_on_base=["lookup-shape"])
        for n in range(30)
    ]
    report, _ = crowded(ON_THE_BASE, cases=cases, not_checked=left_out("a reason"))
    lines = summarise(report).splitlines()
    assert (report.verdict, len(lines) <= 31, max(map(len, lines)) <= 120) == ("pass", True, True)
    hidden = sum(int(line.split()[1]) for line in lines if re.fullmatch(r"  and \d+ more", line))
    assert hidden + sum("KNOWN" in line or "FIXED" in line for line in lines) == 60
    assert "a reason" in summarise(report, verbose=True)


def test_no_reason_for_an_inconclusive_run_is_cut(crowded):
    reasons = [f"reason {n} " + "is long " * 30 for n in range(50)]
    report, _ = crowded(ON_THE_BASE, not_checked=unexcused(*reasons, TRACEBACK))
    text = summarise(report)
    assert all(reason in text for reason in reasons)
    assert "an error in the harness: KeyError: 1" in text and "a.py" not in text


@needs_chromium
@pytest.mark.parametrize(
    ("changes", "gaps", "verdict", "answer"),
    [
        ([NEW_HANG], [], "FAIL", "1.hang eventually-completes a new hang"),
        ([], [], "PASS", "Next: Nothing needs fixing"),
        ([], [TRACEBACK], "INCONCLUSIVE", "an error in the harness: KeyError: 1"),
    ],
)
def test_the_first_screen_has_the_answer(crowded, tmp_path, changes, gaps, verdict, answer):
    _, written = crowded(ON_THE_BASE, *changes, not_checked=unexcused(*gaps))
    heading, next_step, *rest = in_browser(written, FIRST_SCREEN, tmp_path / "profile")
    assert (heading.split()[0], next_step.split()[0]) == (verdict, "Next:")
    assert any(text.startswith(answer) for text in (next_step, rest[0]))
    assert ("logs/subject-1.log" in rest) == bool(gaps and [*written.glob("logs/subject-1.log")])


def test_a_terminal_gets_one_line_of_progress_that_is_redrawn(user_folder):
    near, far = pty.openpty()
    command = [
        sys.executable,
        "-m",
        "kvconform",
        "run",
        "--suite=ring",
        "--seconds=2",
        "--no-cases",
    ]
    with subprocess.Popen(command, stdout=far, env=os.environ | {"TERM": "xterm"}):
        os.close(far)
        shown = b""
        with contextlib.suppress(OSError):  # which is how a terminal ends
            while data := os.read(near, 4096):
                shown += data
    os.close(near)
    line = rb"\r\x1b\[K\d+ examples?, \d+ loads?, 0 findings, \d s of search left(?=\r\x1b\[K)"
    assert len(re.findall(line, shown)) > 1
