"""Findings, and their rendering as HTML and Markdown."""
