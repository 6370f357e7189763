"""Readers for artifacts that use the standard library alone and never unpickle."""
