"""Real, unmodified vLLM. Set KVCONFORM_TEST_RELEASES to a list of versions to check others."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvconform.cases import files
from kvconform_adapters.vllm import releases

pytestmark = pytest.mark.vllm

RELEASES = os.environ.get("KVCONFORM_TEST_RELEASES", "0.29.0 0.30.0 0.35.0 0.36.0").split()
OFFLOADING, SIMPLE = "vllm:OffloadingConnector", "vllm:SimpleCPUOffloadConnector"
MOONCAKE, PREFETCH = "vllm:MooncakeStoreConnector", "vllm:prefetch"
ASCEND = ("ascend:simple", "ascend:prefetch")


def on(release, *values):
    """Keeps a release's tests on one xdist worker, which then imports it once."""
    is_slow = release == "0.30.0" or (release == "0.35.0" and not {*values} & {*ASCEND})
    marks = [pytest.mark.xdist_group(release), *[pytest.mark.slow] * is_slow]
    return pytest.param(release, *values, marks=marks)


@pytest.mark.parametrize(
    ("release", "subject"),
    [on(release, subject) for release in RELEASES for subject in (OFFLOADING, SIMPLE, PREFETCH)]
    + [on(release, MOONCAKE) for release in ("0.21.0", *RELEASES)]
    + [on("0.29.0", "vllm:NixlConnector")]  # its stand-in can hide the bugs that it should show
    + [on(release, subject) for release in ("0.23.0", "0.35.0") for subject in ASCEND],
)
def test_the_bundled_cases_fail_exactly_as_they_say(session, release, subject):
    agrees = release in ("0.29.0", "0.30.0") or subject == MOONCAKE  # no case needs the runner
    worker = "fast" if agrees else "auto"
    run, found, expected = session(subject=subject, vllm=release, worker=worker), {}, {}
    for path, case in files.load_folder(files.BUNDLED).items():
        result = run.run_case(path, case, optional=True)
        assert result.verdict != "inconclusive", result
        findings = run.take_report().findings
        expected[path.name] = {f.rule for f in case.known_failures if f.covers(subject, release)}
        # Some warnings come on most cases, so a case lists only those that it is about.
        found[path.name] = {f.rule for f in findings if f.fails or f.rule in expected[path.name]}
    assert {k: v for k, v in found.items() if v} == {k: v for k, v in expected.items() if v}


@pytest.mark.parametrize("search", ["machine", "walker"])
@pytest.mark.parametrize(
    ("release", "subject", "suite", "rule", "consequence", "fixed_in"),
    [
        on("0.29.0", PREFETCH, "ring", "slot-ownership", "corruption", "0.30.0"),
        on("0.29.0", OFFLOADING, "stores", "stores-are-reachable", "waste", "0.30.0"),
        on("0.36.0", SIMPLE, "queue", "distinct-event-per-store", "delay", None),
    ],
)
def test_search_alone_finds_the_original_bugs(
    session, tmp_path, search, release, subject, suite, rule, consequence, fixed_in
):
    # Without the features with which 0.29.0 has other bugs, which would each be reduced.
    budget = {"examples": 50, "leave_out": ["streams", "draft_tokens", "stages", "offload_decode"]}
    run = session(subject=subject, vllm=release, suite=[suite], search=search, **budget)
    run.search(suite)
    finding = next(finding for finding in run.report.findings if finding.rule == rule)
    assert (finding.consequence, finding.warning) == (consequence, False)
    assert finding.where.startswith("vllm/")
    assert finding.actions <= 10
    if fixed_in:
        case = files.load(tmp_path / finding.case)
        result = session(subject=subject, vllm=fixed_in).run_case(tmp_path, case, optional=False)
        assert result.verdict == "pass"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("release", "name", "rule", "needs"),
    [
        on("0.21.0", "abort-mid-load-released-twice", "one-release-per-request", ["abort"]),
        on("0.29.0", "save-without-block-table", "no-crash-on-legal-input", []),
    ],
)
def test_the_machine_finds_the_original_bugs_in_mooncake(session, release, name, rule, needs):
    run = session(subject=MOONCAKE, vllm=release, suite="lifecycle", search="machine", examples=60)
    path = files.BUNDLED / "founding" / f"{name}.yaml"
    run.run_case(path, files.load(path), optional=False)
    [place] = [f.signature.place for f in run.take_report().findings if f.rule == rule]
    run.search("lifecycle")
    assert any(f.signature.place == place and {*needs} <= {*f.needs} for f in run.report.findings)


@pytest.mark.parametrize("release", [on("0.36.0")])
def test_mooncake_passes_where_it_is_fixed_and_repeats_no_warning(session, release):
    run = session(subject=MOONCAKE, vllm=release)
    for path, case in files.load_folder(files.BUNDLED / "founding").items():
        run.run_case(path, case, optional=True)
    found = sorted((f.rule, f.warning) for f in run.report.findings)
    assert found == [("roles-share-nothing", True), ("scheduler-never-blocks", True)]
    assert (run.report.verdict, run.report.rules["failure-in-time"]) == ("pass", "held")
    assert run.report.stats.loads > 0


@pytest.mark.parametrize("release", [on("0.30.0"), on("0.36.0")])
def test_the_fixed_prefetch_offloader_passes(session, release):
    run = session(
        subject=PREFETCH, vllm=release, examples=100, leave_out=["reload", "fail_forward"]
    )
    run.search("ring")
    assert (run.report.verdict, run.report.rules["slot-ownership"]) == ("pass", "held")


@pytest.mark.parametrize("release", [on("0.36.0")])
def test_the_users_own_options_stay_as_they_are(session, tmp_path, release):
    extra = {"cpu_bytes_to_use": 1 << 40, "blocks_per_chunk": 4}
    config = {"kv_connector": "OffloadingConnector", "kv_connector_extra_config": extra}
    run = session(kv_transfer_config=config, vllm=release)
    for tokens, loads in ((15, 0), (17, 1)):
        (path := tmp_path / "case.yaml").write_text(
            f"{{format: 1, suite: stores, setup: {{max_model_len: {max(16, tokens + 1)}}}, "
            f"actions: [submit: {{request: A, tokens: {tokens}}}]}}"
        )
        assert run.run_case(path, files.load(path), optional=False).verdict == "pass"
        assert run.take_report().stats.loads == loads


@pytest.mark.parametrize("release", [on("0.23.0")])
def test_search_finds_that_ascend_stores_do_not_wait_for_compute(session, release):
    run = session(subject="ascend:simple", device="sim-npu", suite=["queue"], examples=10)
    run.search("queue")
    finding = next(f for f in run.report.findings if f.rule == "store-after-write")
    assert (run.report.vllm, finding.where.split("/")[0]) == (release, "vllm_ascend")


def toy(name):
    return json.dumps({"kv_connector": name, "kv_connector_module_path": "toy_connectors"})


@pytest.mark.slow
def test_a_hit_that_is_never_loaded_is_corruption_in_a_folder_release_too(kvconform):
    folder = releases.import_paths("0.36.0")[0]
    config = toy("ClaimsWithoutLoading")
    run = kvconform(
        "run", "--kv-transfer-config", config, "--vllm", folder, "--examples", 10, "--no-cases"
    )
    assert (run.status, run.report["findings"][0]["rule"]) == (1, "loaded-kv-correct")
    assert f"--vllm {folder}" in run.report["findings"][0]["replay"]


def test_a_release_has_no_native_code_and_no_gpu_packages():
    wheel, dependencies = releases.import_paths("0.36.0")
    assert (wheel / "vllm" / "__init__.py").exists()
    assert not list(wheel.rglob("*.so"))
    names = [path.name.lower() for path in dependencies.iterdir()]
    assert not [name for name in names if name.startswith(("torch", "nvidia", "triton", "cuda"))]


def test_runs_in_parallel_fetch_once_and_never_see_half_a_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(releases, "cache_folder", lambda: tmp_path)
    fills = []

    def fill(target):
        fills.append(target)
        target.mkdir()
        for number in range(200):
            (target / str(number)).touch()

    def fetch(_):
        return len(list(releases._once("release", "a release", fill).iterdir()))

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(fetch, range(4))) == [200] * 4
    assert len(fills) == 1


@pytest.mark.slow
@pytest.mark.parametrize("minor", range(26, 36))
def test_no_feature_is_lost_on_a_supported_release(session, minor):
    run = session(subject=OFFLOADING, vllm=f"0.{minor}", worker="auto")
    assert len(run.prove()) > 30
    assert run.report.inconclusive == []
