"""What users have stored keeps working. Commit b47b583 wrote the files in `stored/format-1`."""

import json
import shutil
from pathlib import Path

import pytest
import yaml

from kvconform.cases import files
from kvconform.cases.signature import departures
from kvconform.config.settings import Settings
from kvconform.runner.corpus_file import CorpusFile

STORED = Path(__file__).parent / "stored" / "format-1"


@pytest.fixture(autouse=True)
def project(user_folder):
    shutil.copytree(STORED, user_folder, dirs_exist_ok=True)


def test_settings_baseline_cases_and_corpus(kvconform, user_folder):
    [corpus] = (user_folder / "corpus").iterdir()
    kept = corpus.read_text()
    run = kvconform("run")
    assert (run.status, run.report["fixed"], run.report["changed"]) == (0, [], [])
    assert run.report["suppressed"]
    assert corpus.read_text().startswith(kept) and len(list(corpus.parent.iterdir())) == 1
    (user_folder / "bugs").write_text("priority long version=0.35.0")
    assert kvconform("run").status == 1


def test_an_entry_for_a_race_that_has_no_detail(kvconform):
    options = ("--suite=ring", "--no-cases", "--baseline=ring-baseline.yaml", "--examples=5")
    run = kvconform("run", "reference:wrapping-ring", *options)
    assert (run.status, sum(run.report["suppressed"].values()) > 0) == (0, True)


def test_a_report_merges_whole_and_its_case_replays(kvconform, user_folder):
    old = json.loads((user_folder / "old-out" / "report.json").read_text())
    new = kvconform("merge", "old-out").report
    [finding], [old_finding] = new.pop("findings"), old.pop("findings")
    assert new["rules"] == dict.fromkeys(new["rules"], "not exercised") | old.pop("rules")
    assert old.pop("stats").items() <= new["stats"].items() and old.items() <= new.items()
    assert finding.pop("replay").split()[2] == f"kvconform-out/{finding['case']}"
    assert {**finding, "replay": old_finding["replay"]}.items() >= old_finding.items()
    assert 'class="copy conflict"' in (user_folder / "kvconform-out" / "report.html").read_text()
    again = kvconform("replay", Path("old-out", finding["case"]), "--out=old-out")
    assert again.status == 1


def test_a_corpus_that_was_kept_under_a_models_config(user_folder):
    """Its name came from a reading of the config that is no longer made."""
    settings = Settings(subject="planted:subject", corpus="corpus", model={"config": "config.json"})
    [stored] = (user_folder / "corpus").iterdir()
    assert len(CorpusFile(settings).read("lifecycle")) == len(stored.read_text().splitlines())


def test_a_baseline_from_a_report_without_workloads_lists_all_that_its_case_has(
    kvconform, user_folder
):
    assert kvconform("baseline", "--out=old-out", "--baseline=new.yaml").status == 0
    [entry] = yaml.safe_load((user_folder / "new.yaml").read_text())["failures"]
    assert set(entry["conditions"]) == departures(files.load(user_folder / entry["case"])) != set()
