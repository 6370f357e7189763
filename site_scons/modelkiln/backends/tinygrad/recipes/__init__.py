"""Runs in the build: what each kind of artifact is made from. Standard library only."""
