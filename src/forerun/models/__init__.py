"""One decoder with a small spec for each family, an adapter for all other models, and the loading of checkpoints."""

from forerun.models.base import Model, Pass, Tables, Tap
from forerun.models.checkpoint import Checkpoint, SavedCheckpoint
from forerun.models.decoder import Decoder
from forerun.models.loading import IMPLEMENTATIONS, load_model
from forerun.models.tokenizer import Tokenizer

__all__ = [
    "IMPLEMENTATIONS",
    "Checkpoint",
    "Decoder",
    "Model",
    "Pass",
    "SavedCheckpoint",
    "Tables",
    "Tap",
    "Tokenizer",
    "load_model",
]
