format: 1
title: A request that was preempted goes on to fill more blocks
source: https://github.com/vllm-project/vllm/pull/57816
suite: lifecycle
setup:
  offload_decode: true
actions:
  - submit: {request: A, tokens: 9, max_tokens: 24}
  - step: {times: 3}
  - reset: {running: true}
known_failures:
  - {subject: "vllm:MooncakeStoreConnector", vllm: ">=0.26,<0.35", rule: recv-exactly-once}
  - {subject: "vllm:MultiConnector", vllm: "<0.33", rule: no-crash-on-legal-input}
  - {subject: "vllm:OffloadingConnector", vllm: "<0.33", rule: no-crash-on-legal-input}
  - {subject: "vllm:SimpleCPUOffloadConnector", vllm: "<0.32", rule: computed-is-stored}
