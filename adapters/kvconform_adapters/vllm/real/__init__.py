"""vLLM's own `Worker` and `GPUModelRunner` on the simulator, with their own Triton kernels.
What lies beneath them is ours: the model, its attention back end, the sampler and the drafter."""
