"""The user's own server: a command, a preset, llama-swap's file, a wrapper or a URL."""
