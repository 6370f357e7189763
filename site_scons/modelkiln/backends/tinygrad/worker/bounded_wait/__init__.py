"""Turns a wait for a stalled GPU into a process exit, so that a supervisor can restart the process."""
