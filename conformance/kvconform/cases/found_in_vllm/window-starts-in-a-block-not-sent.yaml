format: 1
title: The last prompt token is computed again, and its window starts in a block that was not sent
suite: lifecycle
setup:
  groups: [{block_size: 4}, {block_size: 4, window: 6}]
actions:
  - submit: {request: A, tokens: 13}
