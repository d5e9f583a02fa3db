"""Finds and reads a checkpoint: its config, its tokenizer and its tensors."""

from forerun.loader.checkpoint import Checkpoint, Preset
from forerun.loader.opening import open_checkpoint
from forerun.loader.saved import SavedCheckpoint
from forerun.loader.tokenizer.native import Tokenizer

__all__ = ["Checkpoint", "Preset", "SavedCheckpoint", "Tokenizer", "open_checkpoint"]
