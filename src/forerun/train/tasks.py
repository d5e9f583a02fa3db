"""Prompts about a given text. A model seldom asks these of itself, and users often do."""

import random
from collections import abc

_LANGUAGES = ("German", "French", "Spanish", "Italian", "Portuguese", "Dutch")
_SUMMARIES = (
    "Summarize this text.\n\n{text}",
    "{text}\n\nWhat are the main points above?",
    "Give me a short summary:\n{text}",
    "Rewrite this in simpler words: {text}",
)
_RETRIEVALS = (
    "{passages}\n\nUsing these passages, answer the question: {question}",
    "{passages}\n{question}",
    "Question: {question}\n\nSearch results:\n{passages}",
)
_TRANSLATIONS = ("Translate into {language}: {text}", "How would you say this in {language}?\n\n{text}")
_TRANSLATED_CHARACTERS = 240

Exchange = tuple[str, str]  # a prompt and its reply


def task_about(exchanges: abc.Sequence[Exchange], rng: random.Random) -> list[str]:
    """The user's turns of a summary, a question on retrieved passages, or a translation there and back."""
    (question, text), kind = rng.choice(exchanges), rng.randrange(3)
    if kind == 0:
        return [rng.choice(_SUMMARIES).format(text=text)]
    if kind == 1:
        passages = rng.sample([text, rng.choice(exchanges)[1]], 2)
        return [rng.choice(_RETRIEVALS).format(passages="\n\n".join(passages), question=question)]
    opening = text[:_TRANSLATED_CHARACTERS].rpartition(".")[0] or text[:_TRANSLATED_CHARACTERS]
    asked = rng.choice(_TRANSLATIONS).format(language=rng.choice(_LANGUAGES), text=f"{opening}.")
    return [asked, "Now translate that into English."]
