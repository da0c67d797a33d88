"""The subjects `vllm:prefetch` and `vllm:<ConnectorName>`."""

from typing import Any

from kvconform.core.errors import UsageError
from kvconform.protocols import Subject
from kvconform_adapters.vllm import platform


@platform.refusing_an_older_torch()
def subject(name: str, kv_transfer_config: dict[str, Any] | None) -> Subject:
    if not name:
        raise UsageError("name what to test: vllm:<ConnectorName> or vllm:prefetch")
    # The other modules import vLLM, which binds to its platform as it is imported.
    version = platform.install()
    if name == "prefetch":
        from kvconform_adapters.vllm.prefetch import ring

        return Subject(name="vllm:prefetch", ring=ring, vllm_version=version)
    from kvconform_adapters.vllm.connectors import connector_subject, reference_subject

    if name.partition(":")[0] == "reference":
        return reference_subject(name.partition(":")[2], version)
    return connector_subject(name, kv_transfer_config or {}, version)
