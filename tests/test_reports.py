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
from kvconform.results.report import Report, by_cause
from kvconform.rules.checker import Consequence
from kvconform.runner.session import Session
from kvconform_reference.faulty import VARIANTS

NAME = "<img src=x onerror=alert(1)>"
TITLE = "</svg><script>alert(1)</script> ]]> \x1b[2J\x00\n```\n# Owned [link](http://example.org)"
# Once the page is laid out, the script puts what it measured in place of the page.
MEASURE = """<script>
const all = selector => [...document.querySelectorAll(selector)];
const right = element => element.getBoundingClientRect().right;
document.body.textContent = JSON.stringify({
  foreign: all("img, script").length - 1,
  lanes: all("svg .lane").map(lane => lane.textContent),
  conflicts: all("g.conflict text").map(text => text.textContent),
  launches: all("g.leads text").map(text => text.textContent),
  owners: all("svg .owner").map(text => text.textContent),
  arrows: all("path.arrow").filter(path => path.getTotalLength() > 0).length,
  overflowing: all("svg g").filter(g => right(g.children[2]) > right(g.children[1])).length,
  scrolls: document.documentElement.scrollWidth > innerWidth,
});
</script>"""
FOLLOW = """<script>
document.body.textContent = JSON.stringify([...document.querySelectorAll(".list a")].map(link => {
  const section = document.querySelector(link.hash);
  return {
    rule: link.textContent,
    consequence: link.closest("tr").cells[1].textContent,
    subject: section.querySelector("td").textContent,
    links: [...section.querySelectorAll("td a")].map(a => a.href),
    replay: section.querySelector(".replay").textContent,
  };
}));
</script>"""


@pytest.fixture(scope="module")
def out(supervisor, tmp_path_factory):
    """A store of the first request's block is still held when a second one overwrites it."""
    out = tmp_path_factory.mktemp("out")
    text = (files.CONTROLS / "reuse-behind-held-store.yaml").read_text()
    (out / "case.yaml").write_text(re.sub(r"(?<=job: )A", f"'{NAME}'", text))
    case = Case.model_validate(files.load(out / "case.yaml").to_data() | {"title": TITLE})
    session = Session(Settings(subject=case.known_failures[0].subject, out=out), supervisor)
    session.run_case(out / f"{NAME}.yaml", case, optional=False)
    folder.write(session.report, out)
    return out


needs_chromium = pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")


def in_browser(out, script, profile):
    page = (out / "report.html").read_text()
    assert not re.search(r"<(link|script|img|iframe)|url\([^#]", page)
    (out / "measured.html").write_text(re.sub("<meta http-equiv.*>", "", page) + script)
    browser = ["chromium", "--headless", "--no-sandbox", "--disable-gpu", "--no-first-run"]
    offline = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
    options = [f"--user-data-dir={profile}", "--window-size=1280,800", "--dump-dom"]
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
        ] * 2
        assert "--watchdog 45" in finding["replay"]
        run = kvconform(*shlex.split(finding["replay"])[1:])
        assert (run.status, f"FAIL {finding['rule']}" in run.stdout) == (1, True)
    assert all(path.read_bytes() == data for path, data in contents.items())


def test_a_passing_page_says_what_was_left_out(kvconform):
    run = kvconform("run", "--suite=stores", "--shard=1/3", "--examples=2")
    page = (run.out / "report.html").read_text()
    assert run.status == 0
    for words in ("the other shards, 2/3, 3/3", "lifecycle, queue, ring", "skipped"):
        assert words in page and words in run.stdout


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
    assert set(re.findall(r"<(\w+)", rendered)) == {"h2", "h3", "p", "pre", "code"}
    assert "\x1b" not in rendered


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
