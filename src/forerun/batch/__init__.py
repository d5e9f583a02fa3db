"""Batch jobs: a file of requests or a table of prompts in, and its results out, in constant memory."""
