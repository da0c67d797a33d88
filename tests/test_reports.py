"""The forms of the report, with a case whose title and names are hostile."""

import contextlib
import html
import json
import os
import pty
import re
import shutil
import subprocess
import sys
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

from kvconform.cases import files
from kvconform.cases.format import Case
from kvconform.report import folder, perfetto
from kvconform.session import Session
from kvconform.settings import Settings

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
  owners: all("svg .owner").map(text => text.textContent),
  arrows: all("path.arrow").filter(path => path.getTotalLength() > 0).length,
  overflowing: all("svg g").filter(g => right(g.children[2]) > right(g.children[1])).length,
  scrolls: document.documentElement.scrollWidth > innerWidth,
});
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


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_the_page_shows_the_race_in_a_browser_and_runs_nothing(out, tmp_path):
    page = (out / "report.html").read_text()
    assert not re.search(r"<(link|script|img|iframe)|url\([^#]", page)
    (tmp_path / "page.html").write_text(re.sub("<meta http-equiv.*>", "", page) + MEASURE)
    browser = ["chromium", "--headless", "--no-sandbox", "--disable-gpu", "--no-first-run"]
    offline = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
    options = [f"--user-data-dir={tmp_path}", "--window-size=1280,800", "--dump-dom"]
    command = [*browser, *offline, *options, (tmp_path / "page.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    seen = json.loads(html.unescape(re.search("<body>(.*)</body>", dom, re.DOTALL)[1]))
    assert (seen["foreign"], seen["overflowing"], seen["scrolls"]) == (0, 0, False)
    assert {"scheduler", "thread engine", "the compute stream", "stream 2"} <= set(seen["lanes"])
    assert sorted(text.split()[0] for text in seen["conflicts"]) == ["store", "the"]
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
