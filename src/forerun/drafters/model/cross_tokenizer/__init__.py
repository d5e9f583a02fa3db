"""A draft model whose tokenizer is not the target's. Their tokens are matched by their bytes."""
