"""Turns `--vllm VERSION|PATH` into folders for the child's import path.

A release is its official wheel without native libraries, and those of its requirements that a
CPU needs. torch is never among them: the caller's own is used.
"""

import contextlib
import hashlib
import importlib.metadata
import importlib.util
import platform
import re
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import platformdirs
from filelock import FileLock
from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from kvconform.core.errors import UsageError
from kvconform.core.validation import expanded, is_version

OLDEST_TESTED, NEWEST_TESTED = "0.21.0", "0.36.0"
_NOT_FOR_A_CPU = re.compile(
    "torch|triton|nvidia-|cuda-|cupy|nvtx|pynvvideocodec|flashinfer|apache-tvm-ffi|tilelang"
    "|fastsafetensors|instanttensor|quack-|tokenspeed|humming"
)
# With what it needs beyond vLLM's own requirements. The rest of its list is for GPUs and clouds.
_BESIDE_LMCACHE = (
    "aiofile",
    "aiofiles",
    "caio",
    "msgpack",
    "nvtx",
    "opentelemetry-exporter-prometheus",
    "redis",
)
_NEVER_INSTALLED = ("torch", "torchvision", "torchaudio", "triton")


def cache_folder() -> Path:
    return platformdirs.user_cache_path("kvconform")


def import_paths(release: str | None, subject: str = "") -> list[Path]:
    needs_lmcache = subject.startswith("vllm:LMCache") and not importlib.util.find_spec("lmcache")
    # 0.5.7 moved the adapter that vLLM's in-process connector imports.
    version = "0.5.6" if subject.endswith("V1") else "0.5.7.post1"
    lmcache = [packages(f"lmcache=={version}", *_BESIDE_LMCACHE)] if needs_lmcache else []
    return [*(_release(release) if release else ()), *lmcache]


def _release(release: str) -> list[Path]:
    if is_version(release):
        folder = _wheel(release.removeprefix("v"))
        return [folder, _dependencies(_declared_requirements(folder))]
    folder = expanded(release).resolve()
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


@contextlib.contextmanager
def _writing_to_the_cache(what: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(
            f"cannot fetch {what} into {cache_folder()}: {error.strerror}; "
            "XDG_CACHE_HOME chooses another folder"
        ) from None


def _once(name: str, what: str, fill: Callable[[Path], None]) -> Path:
    """A cached folder, which appears whole or not at all however many runs ask for it at once."""
    folder = cache_folder() / name / "site-packages"
    if folder.is_dir():
        return folder
    with _writing_to_the_cache(what):
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.parent / "lock"):
            if not folder.is_dir():
                print(f"kvconform: fetching {what} into {folder.parent}", file=sys.stderr)
                partial = folder.with_name("partial")
                shutil.rmtree(partial, ignore_errors=True)
                fill(partial)
                partial.rename(folder)
    return folder


def _uv(what: str, command: str, folder: Path, *arguments: str, stdin: str = "") -> str:
    with _writing_to_the_cache(what):
        folder.mkdir(parents=True, exist_ok=True)
    result = subprocess.run(
        [
            sys.executable,
            "-m",
            "uv",
            "pip",
            command,
            "--quiet",
            "--python",
            sys.executable,
            *arguments,
        ],
        cwd=folder,  # away from any project whose uv settings would apply
        input=stdin,
        capture_output=True,
        text=True,
        check=False,
    )
    if result.returncode:
        raise UsageError(f"cannot fetch {what}:\n{result.stderr.strip()}")
    return result.stdout


def install(what: str, target: Path, *arguments: str) -> None:
    _uv(what, "install", target.parent, "--target", str(target), *arguments)


def _linux_wheel() -> list[str]:
    """Only a release's Python files are used, so the version of the system's libc is no matter."""
    machine = "aarch64" if platform.machine() in ("aarch64", "arm64") else "x86_64"
    return ["--no-deps", "--only-binary", ":all:", "--python-platform", f"{machine}-manylinux_2_35"]


def _full_version(release: str) -> str:
    """`latest` is looked up each time, and `0.27` is its newest patch unless one is cached."""
    if release.count(".") > 1:
        return release
    cached = [path.parent.name[5:] for path in cache_folder().glob(f"vllm-{release}.*/site-*")]
    if cached:
        return max(cached, key=Version)
    wanted = "vllm" if release == "latest" else f"vllm=={release}.*"
    options = [*_linux_wheel(), "--no-header", "--no-annotate", "--refresh", "-"]
    return _uv(wanted, "compile", cache_folder(), *options, stdin=wanted).strip().split("==")[1]


def _wheel(release: str) -> Path:
    version = _full_version(release)
    return python_files_of(f"vllm-{version}", f"vLLM {version}", f"vllm=={version}")


def packages(*requirements: str) -> Path:
    """Whole packages, native code and scripts included, without their own requirements."""

    def fill(target: Path) -> None:
        install(requirements[0], target, "--no-deps", *requirements)

    return _once(f"packages-{_digest(requirements)}", requirements[0], fill)


def _digest(requirements: Iterable[str]) -> str:
    identity = "\n".join([sys.implementation.cache_tag, platform.machine(), *requirements])
    return hashlib.sha256(identity.encode()).hexdigest()[:12]


def python_files_of(name: str, what: str, requirement: str) -> Path:
    def fill(target: Path) -> None:
        install(what, target, *_linux_wheel(), "--no-cache", requirement)
        for library in list(target.rglob("*.so")):
            library.unlink()

    return _once(name, what, fill)


def _dependencies(requirements: list[str]) -> Path:
    what = "vLLM's dependencies"

    def fill(target: Path) -> None:
        excludes = target.with_name("excludes.txt")
        excludes.write_text("\n".join(_NEVER_INSTALLED))
        # One download cache for all releases, which then share their files through hard links.
        options = ["--excludes", str(excludes), "--cache-dir", str(cache_folder() / "downloads")]
        install(what, target, *options, *requirements)

    return _once(f"dependencies-{_digest(requirements)}", what, fill)
