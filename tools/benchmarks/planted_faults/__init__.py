"""Plants faults in right artifacts, and counts those that the check calls verified."""
