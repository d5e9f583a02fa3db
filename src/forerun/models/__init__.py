"""Models on a backend: one decoder for the native families, and an adapter for all others."""

from forerun.models.base import Model, Pass, Tables, Tap
from forerun.models.decoder import Decoder
from forerun.models.loading import IMPLEMENTATIONS, load_model

__all__ = ["IMPLEMENTATIONS", "Decoder", "Model", "Pass", "Tables", "Tap", "load_model"]
