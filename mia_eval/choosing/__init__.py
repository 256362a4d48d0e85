"""Which defense to choose: `sweep` and `compare`."""
