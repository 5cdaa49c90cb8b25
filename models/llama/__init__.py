"""Our own LLaMA decoder."""
