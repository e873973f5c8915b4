"""Replay each pass as a CUDA graph, while the user's Python is checked beside it."""
