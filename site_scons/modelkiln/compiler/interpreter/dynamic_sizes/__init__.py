"""Sizes that depend on values. Such a value is padded to a static bound, and carries its live size as `extent`."""
