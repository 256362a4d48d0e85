"""For plugin authors: a package to start from, and the suite that every plugin must pass."""
