"""One engine on several nodes, by either of vLLM's executors."""
