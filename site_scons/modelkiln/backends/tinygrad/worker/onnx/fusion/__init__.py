"""Forms of the costly operators that run faster than their plain lowerings."""
