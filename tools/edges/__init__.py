"""Tools that hold compiled arithmetic to exact results, on the values where it tends to go wrong."""
