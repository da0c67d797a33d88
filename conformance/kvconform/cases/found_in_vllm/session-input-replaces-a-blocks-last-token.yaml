format: 1
title: A session's last output fills a block, and new input takes its place
suite: lifecycle
setup:
  offload_decode: true
actions:
  - submit: {request: A, tokens: 6, max_tokens: 2, streams: true}
  - step: {times: 6}
  - append: {request: A, tokens: 7}
known_failures:
  - {subject: "vllm:OffloadingConnector", vllm: "<0.33", rule: loaded-kv-correct}
  - {subject: "vllm:OffloadingConnector", vllm: "<0.33", rule: stores-are-reachable}
  - {subject: "vllm:SimpleCPUOffloadConnector", vllm: "<0.32", rule: loaded-kv-correct}
  - {subject: "vllm:MooncakeStoreConnector", vllm: "<0.32", rule: loaded-kv-correct}
  - {subject: "ascend:simple", vllm: "<0.24", rule: loaded-kv-correct}
