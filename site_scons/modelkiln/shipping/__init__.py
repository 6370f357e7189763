"""Packages and release bundles."""
