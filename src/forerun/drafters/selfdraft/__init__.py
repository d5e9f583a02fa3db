"""Drafters that use the target itself, with no further weights."""
