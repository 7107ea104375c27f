"""From a model reference to a GGUF on disk."""
