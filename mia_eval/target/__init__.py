"""The audited model: loading it, preparing it, and the views that attacks get of it."""
