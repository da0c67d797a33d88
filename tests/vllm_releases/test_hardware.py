"""Real vLLM through the hardware devices, with the simulator in the place of a driver."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from kvconform.cases import files
from kvconform.cases.format import Case
from kvconform.core.errors import UsageError
from kvconform.rules import RULES, ordering
from kvconform_adapters.vllm import releases
from kvconform_hardware.bundle import installed_in, link_into, on_the_machine
from kvconform_hardware.subjects import ListedFaults, listed_rules

pytestmark = pytest.mark.vllm

ROOT = Path(__file__).parents[2]
OFFLOADING, SIMPLE = "vllm:OffloadingConnector", "vllm:SimpleCPUOffloadConnector"
ON_RACES = {name for name, rule in RULES.items() if rule.__module__ == ordering.__name__}
newest, with_known_races = map(pytest.mark.xdist_group, ("0.36.0", "0.35.0"))


@pytest.fixture(autouse=True)
def _rehearsal_devices(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tests" / "subjects")


def replay(session, path):
    session.run_case(path, files.load(path), optional=False)
    report = session.take_report()
    assert not report.inconclusive
    return report.findings


@pytest.mark.slow
@pytest.mark.xdist_group("0.29.0")
def test_real_vllm_fails_in_the_same_places_through_the_cuda_device(session):
    def broken(subject, name):
        run = session(subject=subject, vllm="0.29.0", device="cuda-on-sim")
        return [finding.rule for finding in replay(run, files.BUNDLED / "founding" / name)]

    assert broken("vllm:prefetch", "ring-wraps-into-another-slot.yaml") == ["slot-ownership"]
    assert broken(SIMPLE, "shared-compute-event.yaml") == ["distinct-event-per-store"]
    assert broken(OFFLOADING, "frontier-taken-for-prompt-end.yaml") == ["stores-are-reachable"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("subject", "release", "device"),
    [
        pytest.param(OFFLOADING, "0.35.0", "cuda-on-sim", marks=with_known_races),
        pytest.param(
            "ascend:simple",
            "0.23.0",
            "npu-on-sim",
            marks=[pytest.mark.xdist_group("0.23.0"), pytest.mark.slow],
        ),
    ],
)
def test_each_case_that_rests_on_a_race_shows_wrong_bytes(session, subject, release, device):
    run, shown = session(subject=subject, vllm=release, device=device), {}
    for path, case in files.load_folder(files.BUNDLED).items():
        # There the store also outlives the shutdown, which a device shows first.
        is_hidden = (release, path.stem) == ("0.23.0", "shutdown-with-queued-store")
        if ON_RACES.intersection(listed_rules(case, run)) and not is_hidden:
            shown[path.stem] = [f.known for f in replay(run, path) if f.consequence == "corruption"]
    assert len(shown) >= 3
    assert shown == {name: [True] for name in shown}


@with_known_races
@pytest.mark.slow
def test_only_a_listed_fault_is_taken_for_one(session, tmp_path):
    def is_listed(subject, path):
        settings = {"subject": subject, "vllm": "0.35.0"}
        findings = replay(session(**settings, device="cuda-on-sim"), path)
        return ListedFaults(session(**settings)).include(next(f for f in findings if f.fails))

    assert is_listed(OFFLOADING, files.BUNDLED / "found_in_vllm" / "zeroed-under-a-store.yaml")
    unlisted = files.BUNDLED / "found_in_vllm" / "store-overtakes-compute.yaml"
    assert not is_listed("vllm:reference:store-without-wait", unlisted)
    simpler = tmp_path / "simpler.yaml"
    simpler.write_text("{format: 1, suite: lifecycle, setup: {disk_tier: true}, actions: [kill]}")
    assert is_listed(OFFLOADING, simpler)


@newest
def test_vllms_own_worker_passes_its_round_trips_on_a_device(session):
    """There the model plans each batch on the host, and checks the runner's tensors against it."""
    run = session(subject=OFFLOADING, vllm="0.36.0", device="cuda-on-sim", worker="auto")
    proven = run.prove()
    assert run.subject.engine_details["runner"] == "vLLM's own"
    assert not run.report.inconclusive
    assert {"window", "state", "draft_tokens", "kernel_block_size"} <= {*proven}
    assert not {"ranks", "stages"} & {*proven}


@newest
def test_a_copy_of_pages_that_lie_head_by_head_is_traced(session):
    run = session(subject="vllm:reference", vllm="0.36.0", device="cuda-on-sim")
    actions = [{"submit": {"request": "A", "tokens": 9}}]
    run.run_case(
        ROOT, Case(format=1, suite="stores", setup={"kv_heads": 2}, actions=actions), False
    )
    assert (run.report.findings, run.report.rules["computed-is-stored"]) == ([], "held")


def test_a_release_may_import_its_kernels_before_anything_else(session, tmp_path):
    """As 0.29 does where it finds an NVIDIA driver."""
    (tmp_path / "vllm").mkdir()
    (tmp_path / "vllm" / "__init__.py").write_text("import vllm._C\nraise ValueError('got past')")
    with pytest.raises(UsageError, match="got past"):
        session(subject=OFFLOADING, vllm=str(tmp_path)).suites  # noqa: B018


@newest
def test_vllm_is_told_of_an_amd_gpu_but_not_of_the_simulator(session):
    run = session(subject=SIMPLE, vllm="0.36.0")
    assert run.call("waiting_queues:is_rocm_on_an_amd_gpu") == [True, False]


def test_a_torch_that_lacks_what_the_release_needs_is_refused(session, tmp_path):
    (tmp_path / "vllm").mkdir()
    (tmp_path / "vllm" / "__init__.py").write_text("from torch._yet_to_come import Base")
    (tmp_path / "vllm-9.0.dist-info").mkdir()
    metadata = "Name: vllm\nVersion: 9.0\nRequires-Dist: torch==9.1\n"
    (tmp_path / "vllm-9.0.dist-info" / "METADATA").write_text(metadata)
    with pytest.raises(UsageError, match=r"vLLM 9.0 cannot run on torch 2.* built for torch==9.1"):
        session(subject=OFFLOADING, vllm=str(tmp_path)).suites  # noqa: B018


@pytest.mark.slow
def test_a_bundle_runs_with_no_network_and_no_kvconform_installed(tmp_path):
    bundle, python = tmp_path / "a bundle", "{}.{}".format(*sys.version_info)
    options = ["--vllm", "0.36.0", "--python", python, "--machine", os.uname().machine]
    environment = os.environ | {"PYTHON": sys.executable}
    subprocess.run([ROOT / "ci" / "bundle", bundle, *options], env=environment, check=True)
    assert sum(path.stat().st_size for path in bundle.iterdir()) < 48 << 20

    machine = tmp_path / "machine"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", machine], check=True)
    [packages] = machine.glob("lib/*/site-packages")
    installed = installed_in([*releases.import_paths("0.36.0"), *sys.path])
    link_into(packages, [installed[name] for name in on_the_machine(installed)])
    environment = os.environ | {
        "PYTHON": str(machine / "bin" / "python"),
        "PYTHONPATH": str(ROOT / "tests" / "subjects"),
    }
    offline = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && "$@"', "-"]
    command = [
        *offline,
        bundle / "run",
        "cuda-on-sim",
        "-k",
        "external-reset or whole-prompt or ring-wraps",
    ]
    subprocess.run(command, cwd=tmp_path, env=environment, check=True)
    evidence = json.loads((tmp_path / "kvconform-out" / "hardware-evidence.json").read_text())
    [known] = [entry for entry in evidence["results"] if entry["outcome"] == "known failure"]
    assert (known["subject"], known["vllm"], evidence["verdict"]) == (OFFLOADING, "0.36.0", "pass")
