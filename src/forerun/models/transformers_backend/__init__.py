"""Runs any causal model of transformers, with its matrix products on Forerun's kernels."""

from forerun.models.transformers_backend.model import TransformersModel

__all__ = ["TransformersModel"]
