"""`--vllm VERSION` for an Ascend subject: that release, and the vllm-ascend made for it."""

import importlib.util
from pathlib import Path

from packaging.version import Version

from kvconform.core.validation import is_version
from kvconform_adapters.vllm import releases

DEFAULT_RELEASE = "0.23.0"


def import_paths(release: str | None, subject: str = "") -> list[Path]:
    if release is None and not importlib.util.find_spec("vllm_ascend"):
        release = DEFAULT_RELEASE
    paths = releases.import_paths(release)
    if release is None or not is_version(release):
        return paths
    # Some vLLM releases have only a release candidate of vllm-ascend.
    version = Version(paths[0].parent.name.removeprefix("vllm-")).base_version
    requirement = f"vllm-ascend>={version}rc0,<={version}"
    name = f"vllm-ascend-{version}"
    return [releases.python_files_of(name, f"vllm-ascend for vLLM {version}", requirement), *paths]
