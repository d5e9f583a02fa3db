"""A draft model: a smaller one, or the target's own quantised copy."""
