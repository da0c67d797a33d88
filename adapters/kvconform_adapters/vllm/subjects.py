"""The subjects `vllm:prefetch`, `vllm:uva` and `vllm:<ConnectorName>`."""

import dataclasses
import importlib.util
import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from kvconform.config.deployment import Deployment
from kvconform.config.serve_lines import ServeLine
from kvconform.core.errors import UsageError
from kvconform.core.losses import Loss, one_line
from kvconform.core.missing import misfit
from kvconform.protocols import Subject
from kvconform_adapters.vllm.releases import NEWEST_TESTED
from kvconform_adapters.vllm.seams import loader

_OFFLOADERS_OF_WEIGHTS = ("prefetch", "uva")


def _never_started(*args: Any) -> NoReturn:
    raise AssertionError("a subject that has lost everything is not run")


def loaded(name: str, make: Callable[[str], Subject]) -> Subject:
    """What `make` returns for vLLM's version, or else a subject that says why it cannot be run."""
    loader.install()
    # The other modules import vLLM, which binds to its platform as it is imported.
    from kvconform_adapters.vllm import platform

    try:
        with platform.refusing_an_older_torch():
            return dataclasses.replace(make(platform.install()), newest_tested=NEWEST_TESTED)
    except UsageError:
        raise
    except Exception as error:
        if not (cause := misfit(error)):
            raise UsageError(f"cannot load {name}: {one_line(error)}") from None
        is_a_ring = name.partition(":")[2] in _OFFLOADERS_OF_WEIGHTS
        return Subject(
            name=name,
            engine=None if is_a_ring else _never_started,
            ring=_never_started if is_a_ring else None,
            losses=[Loss(None, cause)],
            vllm_version=getattr(sys.modules.get("vllm"), "__version__", None),
            newest_tested=NEWEST_TESTED,
        )


def read_deployment(lines: Sequence[ServeLine]) -> Deployment:
    loader.install()
    from kvconform_adapters.vllm import platform

    with platform.refusing_an_older_torch():
        platform.install()
        _register_the_devices_connectors()
        with platform.without_triton():
            from kvconform_adapters.vllm.served import deployment, pair
    return pair.read(lines) if lines[1:] else deployment.read(lines[0])


def _register_the_devices_connectors() -> None:
    if hasattr(sys.modules["torch"], "npu") and importlib.util.find_spec("vllm_ascend"):
        from kvconform_adapters.ascend.subjects import register_connectors

        register_connectors()


def subject(name: str, kv_transfer_config: dict[str, Any] | None) -> Subject:
    if not name:
        raise UsageError("name what to test: vllm:<ConnectorName>, vllm:prefetch or vllm:uva")

    def make(version: str) -> Subject:
        if name in _OFFLOADERS_OF_WEIGHTS:
            from kvconform_adapters.vllm import weights

            return weights.subject(name, version)
        _register_the_devices_connectors()
        from kvconform_adapters.vllm.connectors import connector_subject, reference_subject

        if name.partition(":")[0] == "reference":
            return reference_subject(name.partition(":")[2], version)
        config = dict(kv_transfer_config or {})
        if name == "FSOffloadingSpec":
            extra = {"spec_name": name, **config.get("kv_connector_extra_config", {})}
            config |= {"kv_connector": "OffloadingConnector", "kv_connector_extra_config": extra}
        return connector_subject(name, config, version)

    return loaded(f"vllm:{name}", make)
