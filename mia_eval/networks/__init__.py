"""From whatever a user saved to the networks that it could be."""
