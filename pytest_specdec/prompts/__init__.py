"""Prompt sets: their readers, sampling and selection."""
