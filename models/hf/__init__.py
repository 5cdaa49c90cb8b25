"""transformers' models behind our interface."""
