"""vllm-ascend as a subject, on the vLLM adapter."""
