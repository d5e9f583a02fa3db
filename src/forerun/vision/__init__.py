"""Pictures in a prompt: their files, their pixels, and their place among the tokens."""
