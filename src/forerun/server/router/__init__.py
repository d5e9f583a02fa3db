"""Serves every model on the machine at one address. Each one that is loaded has a process of its own."""
