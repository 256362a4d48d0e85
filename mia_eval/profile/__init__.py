"""Audit profiles: their schema, inheritance and overrides. Nothing here imports torch."""
