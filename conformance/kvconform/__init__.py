"""A conformance suite for the code that moves KV cache and weights on and off accelerators."""
