"""How the names of models are compared."""


def plain_name(name: str) -> str:
    """As in Ollama, the case does not matter, and the tag `latest` may be left out."""
    return name.lower().removeprefix("ollama:").removesuffix(":latest")
