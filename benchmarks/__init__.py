"""Measurements that take too long for the tests. Run one with `python -m benchmarks.NAME`."""
