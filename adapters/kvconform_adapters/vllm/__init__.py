"""Real vLLM as a subject. Nothing here is imported before a release has been chosen."""
