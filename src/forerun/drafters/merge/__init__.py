"""Runs several drafters as one."""
