"""Runs in the build: what a plan is made from. Standard library only."""
