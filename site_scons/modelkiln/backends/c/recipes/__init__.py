"""The recipe of a library, and the tasks that it gives to workers."""
