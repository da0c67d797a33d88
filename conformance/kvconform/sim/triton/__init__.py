"""Triton kernels on the simulator. Triton's own interpreter takes a hundred times as long and
700 MB, so a small evaluator runs a kernel's source, and that interpreter only what is left."""
