import pytest
import yaml

SETTINGS = 'subject = "misbehaving:breaks_as_told"\nexamples = 40\nsearch = "walker"\n'


@pytest.fixture
def have(user_folder):
    (user_folder / "kvconform.toml").write_text(SETTINGS)
    return (user_folder / "bugs").write_text


def entries(folder):
    return yaml.safe_load((folder / "kvconform-baseline.yaml").read_text())["failures"]


def test_known_failures_pass_new_ones_fail_and_fixed_ones_are_flagged(kvconform, have, user_folder):
    have("0.35.0 large")
    assert kvconform("run").status == 1
    assert kvconform("baseline", "--link", "https://example.org/1").status == 0
    [entry] = entries(user_folder)
    assert (entry["vllm"], entry["link"]) == ("==0.35.*", "https://example.org/1")
    assert (user_folder / entry["case"]).exists()

    known = kvconform("run", "--seed", 1)
    assert (known.status, "KNOWN no-crash-on-legal-input" in known.stdout) == (0, True)

    have("0.36.0 large")
    assert kvconform("run").status == 1

    have("0.35.0 large deep")
    new = kvconform("run")
    failing = [f["message"] for f in new.report["findings"] if not f["baselined"]]
    assert (new.status, failing) == (1, ["the subject raised KeyError: 'no such slot'"])

    have("0.35.0")
    fixed = kvconform("run")
    assert (fixed.status, fixed.report["fixed"]) == (0, [entry["case"]])
    assert "FIXED" in fixed.stdout
    assert (kvconform("baseline").status, entries(user_folder)) == (0, [])


def test_a_known_failure_is_an_expected_one_in_pytest(kvconform, pytester, have, monkeypatch):
    monkeypatch.chdir(pytester.path)
    (pytester.path / "kvconform.toml").write_text(SETTINGS)
    (pytester.path / "bugs").write_text("0.35.0 large")
    assert kvconform("baseline").status == 0
    outcomes = pytester.runpytest_subprocess("--kvconform").parseoutcomes()
    assert (outcomes["xfailed"], "failed" in outcomes) == (1, False)


def test_a_mistake_in_the_file_is_named(kvconform, have, user_folder):
    (user_folder / "kvconform-baseline.yaml").write_text(
        "format: 1\nfailures:\n- {subject: x, rule: slot-ownership, case: a.yaml, lnk: b}\n"
    )
    run = kvconform("run")
    assert run.status == 2
    assert (
        "kvconform-baseline.yaml:3: failures[0].lnk: unknown name; did you mean 'link'"
        in run.stderr
    )
