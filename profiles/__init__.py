"""The shipped audit profiles."""
