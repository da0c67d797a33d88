import json

import pytest

RING = "format: 1\nsuite: ring\nsetup: {modules: 5, prefetch_step: 2}\nactions: [forward]\n"
QUICK_RING = ("--kvconform-suite=ring", "--kvconform-examples=20")


def test_the_plugin_costs_nothing_unless_it_is_used(pytester):
    pytester.makepyfile(
        """
        import sys

        def test_imports(request):
            assert request.config.pluginmanager.has_plugin("kvconform")
            assert not {"torch", "pydantic", "yaml", "kvconform.runner"} & sys.modules.keys()
        """
    )
    pytester.runpytest_subprocess().assert_outcomes(passed=1)


def test_a_dropped_in_case_is_a_test_and_pytest_imports_no_torch(pytester):
    pytester.mkdir("kvconform_cases").joinpath("five.yml").write_text(RING)
    pytester.makeconftest(
        """
        import sys

        def pytest_sessionfinish():
            print("torch imported:", "torch" in sys.modules)
        """
    )
    result = pytester.runpytest_subprocess("--kvconform", *QUICK_RING, "-v")
    result.assert_outcomes(passed=7, skipped=1)
    result.stdout.fnmatch_lines(["kvconform::case?five.yml? PASSED*", "*torch imported: False"])


@pytest.mark.parametrize("workers", ["0", "2"])
def test_findings_fail_and_known_ones_xfail(pytester, workers):
    pytester.mkdir("kvconform_cases").joinpath("five.yaml").write_text(RING)
    result = pytester.runpytest_subprocess(
        "--kvconform=reference:wrapping-ring", *QUICK_RING, "-n", workers
    )
    result.assert_outcomes(passed=4, skipped=1, failed=1 + max(1, int(workers)), xfailed=1)
    result.stdout.fnmatch_lines(
        ["FAIL slot-ownership (corruption)*", "*replay: kvconform replay *"]
    )
    report = json.loads((pytester.path / "kvconform-out" / "report.json").read_text())
    [finding] = report["findings"]
    assert [f["origin"] for f in (finding, *finding["others"])].count("case") == 2
    assert (report["verdict"], report["stats"]["examples"]) == ("fail", 20)


def test_a_bad_case_stops_the_run_with_its_cause(pytester):
    pytester.mkdir("kvconform_cases").joinpath("bad.yaml").write_text(
        RING.replace("forward", "froward")
    )
    result = pytester.runpytest_subprocess("--kvconform")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines(["*bad.yaml:4: actions?0?.froward: *did you mean 'forward'*"])
