"""An imitation of vLLM's worker and model runner, for `--worker fast` and for where they cannot
run. It calls the connector through vLLM's own glue."""
