"""The two search drivers, and the batching and randomness that they share."""
