"""Sizes that depend on values. Such a value is padded to a static bound, and rule_for its live size as `extent`."""
