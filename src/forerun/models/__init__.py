"""Models on a backend: one decoder for the native families, and the transformers backend for all others."""

from forerun.models.base import Embeddings, Model, Pass, Tap
from forerun.models.decoder import Decoder
from forerun.models.loading import load_model

__all__ = ["Decoder", "Embeddings", "Model", "Pass", "Tap", "load_model"]
