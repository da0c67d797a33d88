"""The manual says what the code is."""

import re
import runpy
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *(ROOT / "docs").rglob("*.md")]


def test_the_rule_reference_is_up_to_date():
    script = runpy.run_path(str(ROOT / "docs" / "make_rule_reference.py"))
    assert script["PAGE"].read_text() == script["render"]()


def test_the_architecture_page_shows_the_layers_of_the_contract():
    contracts = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]
    layers = [layer.split(" | ") for layer in reversed(contracts["contracts"][0]["layers"][1:])]
    table = (ROOT / "docs" / "architecture.md").read_text().split("| Must not know |\n")[-1]
    rows = [line.split("|")[1] for line in table.split("\n\n")[0].splitlines()[1:]]
    assert [re.findall(r"`(\w+)`", row) for row in rows] == layers


def anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_the_readme_lists_every_page():
    listed = (ROOT / "README.md").read_text().partition("## Manual")[2]
    paths = (page.relative_to(ROOT).as_posix() for page in PAGES if page.name != "README.md")
    assert [path for path in paths if f"({path})" not in listed] == []


def test_every_link_leads_somewhere():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page, path)
            assert not anchor or anchor in anchors(target), (page, path, anchor)
