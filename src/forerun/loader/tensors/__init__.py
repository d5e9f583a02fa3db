"""Tensors in files, quantised checkpoints, LoRA adapters, and the cache of packed weights."""
