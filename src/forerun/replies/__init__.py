"""Reasoning and function calls: how a model writes them, how that is enforced, and how it is read."""
