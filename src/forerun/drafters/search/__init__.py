"""Grows a draft tree from rows of logits, for every drafter that has them."""
