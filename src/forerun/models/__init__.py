"""One decoder, a small spec for each family, and the loading of Hugging Face checkpoints."""

from forerun.models.checkpoint import Checkpoint, Tokenizer
from forerun.models.decoder import Decoder, ForwardPass, Tap

__all__ = ["Checkpoint", "Decoder", "ForwardPass", "Tap", "Tokenizer"]
