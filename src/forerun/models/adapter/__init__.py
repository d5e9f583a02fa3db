"""Runs any causal model of transformers, with its matrix products on Forerun's kernels."""

from forerun.models.adapter.model import Adapter

__all__ = ["Adapter"]
