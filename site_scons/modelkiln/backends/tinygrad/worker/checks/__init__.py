"""Compare a written artifact with its oracle."""
