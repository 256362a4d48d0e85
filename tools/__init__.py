"""Scripts that write the repository's generated files."""
