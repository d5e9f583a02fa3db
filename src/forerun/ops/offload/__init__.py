"""Runs a model whose layers do not all fit in the device's memory."""
