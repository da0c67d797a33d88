format: 1
title: An indexer's pages and the MLA pages overlap in a file
subject: vllm:FSOffloadingSpec
vllm: 0.36.0
suite: lifecycle
setup: {groups: [{block_size: 16}], layers: 3, mla: true, indexer_bytes: 24}
actions:
  - submit: {request: A, tokens: 40}
