"""Measure speculative decoding in llama.cpp, as pytest tests."""
