format: 1
title: a load copy writes a device buffer that the forward of module 3 reads, and nothing orders the two
subject: reference:wrapping-ring
suite: ring
setup: {modules: 4, prefetch_step: 3}
actions:
- forward: {}
