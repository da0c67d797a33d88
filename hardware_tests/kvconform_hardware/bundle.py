"""`ci/bundle`: kvconform and a vLLM release in one folder, for a machine with no network."""

import argparse
import contextlib
import os
import re
import shlex
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Iterable
from importlib.metadata import Distribution, distributions, requires
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from kvconform.core.errors import UsageError
from kvconform.process.supervisor import ENVIRONMENT
from kvconform_adapters.vllm import releases
from kvconform_hardware.evidence import commit_of
from kvconform_hardware.subjects import BUNDLED_SUBJECTS

_ON_THE_MACHINE = ("torch", "numpy", "pytest", "pluggy", "hypothesis", "transformers")
_ONLY_FOR_FETCHING = ("uv",)
# Of the hundreds that vLLM asks for, these are what its offloaders import. The list only saves
# time: whatever else a release turns out to need is added.
_NEEDED_BY_VLLM = """
    aiohappyeyeballs aiohttp aiosignal apache-tvm-ffi attrs cachetools cbor2 certifi cloudpickle
    compressed-tensors einops frozenlist llguidance loguru msgspec multidict pillow
    prometheus-client propcache psutil pybase64 pyzmq requests urllib3 uvloop xgrammar yarl
"""
_ROUND_TRIPS = f"""
from unittest import mock
from kvconform.config import plugins
device = plugins.installed("devices")["sim"].load()()
from kvconform.cases.format import Case
from kvconform.harness.round_trips import RoundTrips
from kvconform.process.loaded_subject import LoadedSubject
round_trips = RoundTrips()
for name in {BUNDLED_SUBJECTS["vllm"]}:
    choice = plugins.SubjectChoice(name=name)
    loaded = LoadedSubject(choice, "fast", device, mock.Mock(), round_trips)
    for suite in loaded.describe().suites:
        if losses := loaded.prepare(suite)[0]:
            raise SystemExit(losses[0])
    if loaded.subject.engine:
        outcome = loaded.interpreter.run(Case.model_validate(loaded.describe().round_trip))
        if outcome.failed or not outcome.stats["loads"]:
            raise SystemExit(f"{{name}}: {{outcome.inconclusive or outcome.refusal or outcome}}")
"""

Installed = dict[str, Distribution]


def installed_in(folders: Iterable[Path | str]) -> Installed:
    found = list(distributions(path=[str(folder) for folder in folders]))
    return {canonicalize_name(distribution.name): distribution for distribution in found[::-1]}


def _with_requirements(names: Iterable[str], installed: Installed, less: Iterable[str]) -> set[str]:
    seen, unread = set(less), [Requirement(name) for name in names]
    while unread:
        requirement = unread.pop()
        name = canonicalize_name(requirement.name)
        applies = not requirement.marker or requirement.marker.evaluate({"extra": ""})
        if applies and name in installed and name not in seen:
            seen.add(name)
            unread += map(Requirement, installed[name].requires or ())
    return seen - set(less)


def _top_level(distribution: Distribution) -> set[str]:
    return {file.parts[0] for file in distribution.files or ()} - {"..", "__pycache__", "bin"}


def on_the_machine(installed: Installed) -> set[str]:
    return _with_requirements(_ON_THE_MACHINE, installed, less=())


def link_into(folder: Path, chosen: Iterable[Distribution]) -> None:
    for distribution in chosen:
        for name in _top_level(distribution):
            with contextlib.suppress(FileExistsError):  # several may share a namespace
                (folder / name).symlink_to(str(distribution.locate_file(name)))


def _needed_by_vllm(packages: Path, carried: set[str], installed: Installed) -> set[str]:
    """Runs the subjects' round trips on the simulator, with nothing in sight but what the machine
    will have, and adds the packages that they miss until they pass."""
    provided = on_the_machine(installed)
    needed = installed.keys() & _NEEDED_BY_VLLM.split()
    with tempfile.TemporaryDirectory() as in_sight:
        while True:
            link_into(Path(in_sight), [installed[name] for name in provided | carried | needed])
            path = {"PYTHONPATH": os.pathsep.join([str(packages), in_sight])}
            result = subprocess.run(
                [sys.executable, "-S", "-P", "-c", _ROUND_TRIPS],
                env=os.environ | ENVIRONMENT | path | {"PYTHONDONTWRITEBYTECODE": ""},
                capture_output=True,
                text=True,
                check=False,
            )
            if not result.returncode:
                return needed
            missing = set(re.findall(r"No module named '(\w+)", result.stderr)[-1:])
            owners = {
                name
                for name in installed.keys() - provided - carried - needed
                if missing & {entry.partition(".")[0] for entry in _top_level(installed[name])}
            }
            if not owners:
                raise UsageError(
                    f"vLLM's offloaders fail their round trip:\n{result.stderr[-2000:]}"
                )
            print(f"ci/bundle: vLLM also needs {', '.join(owners)}", file=sys.stderr)
            needed |= owners


def _all_but_python(folder: str, names: list[str]) -> list[str]:
    """vLLM's wheel also has tables for its kernels, and a server's programs."""
    return [name for name in names if Path(folder, name).is_file() and not name.endswith(".py")]


def _without_bytecode(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
    member.uid = member.gid = 0
    return None if member.name.endswith("__pycache__") else member


def build(checkout: Path, folder: Path, vllm: str | None, python: str, machine: str) -> None:
    ours = ("run", "built-for", "packages.tar.gz", "kvconform-out")
    if folder.exists() and not (
        folder.is_dir() and all(path.name in ours for path in folder.iterdir())
    ):
        raise UsageError(f"{folder} exists, and is neither empty nor a bundle")
    release = releases.import_paths(vllm)
    installed = installed_in([*release[1:], *sys.path])
    left_out = (*_ON_THE_MACHINE, *_ONLY_FOR_FETCHING)
    carried = _with_requirements(requires("kvconform") or (), installed, left_out)
    target = ["--python-version", python, "--python-platform", f"{machine}-manylinux_2_31"]
    with tempfile.TemporaryDirectory() as scratch:
        packages = Path(scratch, "packages")
        releases.install("kvconform", packages, "--no-deps", "--no-cache", str(checkout))
        for wheel in release[:1]:
            shutil.copytree(wheel / "vllm", packages / "vllm", ignore=_all_but_python)
            for metadata in wheel.glob("vllm-*.dist-info"):
                shutil.copytree(metadata, packages / metadata.name)
            carried |= _needed_by_vllm(packages, carried, installed)
        pinned = [f"{name}=={installed[name].version}" for name in sorted(carried)]
        releases.install(
            "the packages", packages, "--no-deps", "--only-binary=:all:", *target, *pinned
        )
        folder.mkdir(parents=True, exist_ok=True)
        with tarfile.open(folder / "packages.tar.gz", "w:gz", compresslevel=6) as archive:
            archive.add(packages, ".", filter=_without_bytecode)
    facts = {
        "BUILT_FOR": f"--python {python} --machine {machine}",
        "KVCONFORM_COMMIT": commit_of(checkout) or "",
    }
    (folder / "built-for").write_text("".join(f"{k}={shlex.quote(v)}\n" for k, v in facts.items()))
    shutil.copyfile(Path(__file__).with_suffix(".sh"), folder / "run")
    (folder / "run").chmod(0o755)


def main() -> int:
    parser = argparse.ArgumentParser(prog="ci/bundle", description=__doc__)
    parser.add_argument("checkout", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("folder", type=Path, metavar="DIR")
    parser.add_argument("--vllm", metavar="VERSION|PATH", help="default: the machine's own")
    parser.add_argument("--python", default="3.12", help="the machine's (default: %(default)s)")
    parser.add_argument("--machine", default="x86_64", choices=("x86_64", "aarch64"))
    arguments = parser.parse_args()
    try:
        build(**vars(arguments))
    except (UsageError, OSError) as error:
        print(f"ci/bundle: {error}", file=sys.stderr)
        return 2
    size = sum(path.stat().st_size for path in arguments.folder.iterdir()) / (1 << 20)
    print(f"{arguments.folder}: {size:.1f} MiB. Copy it to the machine, and start its `run`.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
