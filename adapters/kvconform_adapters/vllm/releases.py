"""Turns `--vllm VERSION|PATH` into folders for the child's import path.

A release is its official wheel without native libraries, and those of its requirements that a
CPU needs. torch is never among them: the caller's own is used.
"""

import hashlib
import importlib.metadata
import importlib.util
import platform
import re
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterable
from pathlib import Path

import platformdirs
from filelock import FileLock
from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from kvconform.errors import UsageError
from kvconform.settings import is_version

NEWEST_TESTED = "0.35.0"
_NOT_FOR_A_CPU = re.compile(
    "torch|triton|nvidia-|cuda-|cupy|nvtx|pynvvideocodec|flashinfer|apache-tvm-ffi|tilelang"
    "|fastsafetensors|instanttensor|quack-|tokenspeed|humming"
)
_NEVER_INSTALLED = ("torch", "torchvision", "torchaudio", "triton")


def cache_folder() -> Path:
    return platformdirs.user_cache_path("kvconform")


def import_paths(release: str | None) -> list[Path]:
    if release is None:
        return []
    if is_version(release):
        folder = _wheel(release.removeprefix("v"))
        return [folder, _dependencies(_declared_requirements(folder))]
    folder = Path(release).expanduser().resolve()
    if not (folder / "vllm" / "__init__.py").is_file():
        raise UsageError(f"--vllm: {release} is neither a version nor a folder with a vllm package")
    if importlib.util.find_spec("vllm"):  # a developer's environment has the dependencies already
        return [folder]
    requirements = _declared_requirements(folder) or _declared_requirements(_wheel(NEWEST_TESTED))
    return [folder, _dependencies(requirements)]


def _declared_requirements(folder: Path) -> list[str]:
    for wheel in importlib.metadata.distributions(name="vllm", path=[str(folder)]):
        return _for_a_cpu(wheel.requires or ())
    checkout = folder / "requirements" / "common.txt"
    lines = checkout.read_text(encoding="utf-8").splitlines() if checkout.is_file() else ()
    return _for_a_cpu(line.partition("#")[0] for line in lines)


def _for_a_cpu(lines: Iterable[str]) -> list[str]:
    kept = []
    for line in lines:
        try:
            requirement = Requirement(line)
        except InvalidRequirement:  # blank, or one of pip's own options
            continue
        applies = requirement.marker is None or requirement.marker.evaluate({"extra": ""})
        if applies and not _NOT_FOR_A_CPU.match(canonicalize_name(requirement.name)):
            kept.append(str(requirement))
    return sorted(kept)


def _once(name: str, what: str, fill: Callable[[Path], None]) -> Path:
    """A cached folder, which appears whole or not at all however many runs ask for it at once."""
    folder = cache_folder() / name / "site-packages"
    if not folder.is_dir():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.parent / "lock"):
            if not folder.is_dir():
                print(f"kvconform: fetching {what} into {folder.parent}", file=sys.stderr)
                partial = folder.with_name("partial")
                shutil.rmtree(partial, ignore_errors=True)
                fill(partial)
                partial.rename(folder)
    return folder


def _install(what: str, target: Path, *arguments: str) -> None:
    command = [sys.executable, "-m", "uv", "pip", "install", "--quiet", "--python", sys.executable]
    result = subprocess.run(
        [*command, "--target", str(target), *arguments],
        cwd=target.parent,  # away from any project whose uv settings would apply
        capture_output=True,
        text=True,
        check=False,
    )
    if result.returncode:
        raise UsageError(f"--vllm: cannot fetch {what}:\n{result.stderr.strip()}")


def _wheel(version: str) -> Path:
    version += ".0" * (version.count(".") == 1)
    return python_files_of(f"vllm-{version}", f"vLLM {version}", f"vllm=={version}")


def python_files_of(name: str, what: str, requirement: str) -> Path:
    def fill(target: Path) -> None:
        # Only its Python files are used, so the Linux wheel serves on any system.
        machine = "aarch64" if platform.machine() in ("aarch64", "arm64") else "x86_64"
        options = ["--no-deps", "--no-cache", "--only-binary", ":all:"]
        options += ["--python-platform", f"{machine}-manylinux_2_35"]
        _install(what, target, *options, requirement)
        for library in list(target.rglob("*.so")):
            library.unlink()

    return _once(name, what, fill)


def _dependencies(requirements: list[str]) -> Path:
    what = "vLLM's dependencies"
    identity = "\n".join([sys.implementation.cache_tag, platform.machine(), *requirements])

    def fill(target: Path) -> None:
        excludes = target.with_name("excludes.txt")
        excludes.write_text("\n".join(_NEVER_INSTALLED))
        # One download cache for all releases, which then share their files through hard links.
        options = ["--excludes", str(excludes), "--cache-dir", str(cache_folder() / "downloads")]
        _install(what, target, *options, *requirements)

    return _once(f"dependencies-{hashlib.sha256(identity.encode()).hexdigest()[:12]}", what, fill)
