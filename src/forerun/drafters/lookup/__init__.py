"""Drafters that look their tokens up: in earlier text, in earlier logits, or in what a request brings."""
