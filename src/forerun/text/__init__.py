"""Between the user's text and the engine's tokens."""

from forerun.text.conversations import Conversation, Tools, render_conversation
from forerun.text.detokenizer import Detokenizer
from forerun.text.prompts import encode_chat, encode_prediction, encode_prompt

__all__ = [
    "Conversation",
    "Detokenizer",
    "Tools",
    "encode_chat",
    "encode_prediction",
    "encode_prompt",
    "render_conversation",
]
