"""Similarity, alignment, statistics and grades."""
