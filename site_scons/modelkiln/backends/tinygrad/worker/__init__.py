"""Runs in a worker: compile and check artifacts through tinygrad's public API."""
