"""Structured output: from a request's schema or pattern to the tokens that may come next, by llguidance."""
