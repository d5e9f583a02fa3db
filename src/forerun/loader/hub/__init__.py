"""The Hugging Face Hub: a model's address, its files, and their place in the cache."""
