"""Between the user's text and the engine's tokens."""

from forerun.text.detokenizer import Detokenizer
from forerun.text.prompts import Conversation, encode_conversation, encode_prediction, encode_prompt

__all__ = ["Conversation", "Detokenizer", "encode_conversation", "encode_prediction", "encode_prompt"]
