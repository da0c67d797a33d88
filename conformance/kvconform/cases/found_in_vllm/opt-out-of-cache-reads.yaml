format: 1
title: A request that opts out of cache reads repeats a stored prompt
source: https://github.com/vllm-project/vllm/pull/54998
suite: lifecycle
actions:
  - submit: {request: A, tokens: 9, max_tokens: 4}
  - step: {times: 12}
  - submit: {request: B, tokens: 9, prefix: A, skips_cache: true}
known_failures:
  - {subject: "vllm:MooncakeStoreConnector", vllm: "<0.31", rule: honours-cache-opt-out}
  - {subject: "vllm:MultiConnector", vllm: "<0.31", rule: honours-cache-opt-out}
  - {subject: "vllm:NixlConnector", vllm: "<0.31", rule: honours-cache-opt-out}
  - {subject: "vllm:SimpleCPUOffloadConnector", vllm: "<0.30", rule: honours-cache-opt-out}
  - {subject: "ascend:simple", vllm: "<0.27", rule: honours-cache-opt-out}
