"""Plans an audit, runs its work units and collects the findings."""
