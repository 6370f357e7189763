"""Runs in the user's program: load, call and watch artifacts."""
