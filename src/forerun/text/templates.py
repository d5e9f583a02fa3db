"""Finds and reads chat templates."""

import json
import os
import re
from pathlib import Path

from jinja2 import TemplateSyntaxError

from forerun.errors import OptionError
from forerun.loader import Checkpoint
from forerun.loader.tokenizer.chat_template import compile_template
from forerun.loader.tokenizer.template_work import TemplateLimitError
from forerun.utils.files import read_text, user_path


def read_template(name: str | os.PathLike[str]) -> str | dict[str, str]:
    """One that comes with Forerun, a Jinja file, or transformers' JSON that holds one or several by name."""
    if not isinstance(name, str | os.PathLike) or re.search("{[{%]", os.fspath(name)):
        raise OptionError(f"chat_template names a file, and is not {name!r:.40}; save the template in one")
    shipped = {path.stem: path for path in Path(__file__).parent.glob("*.jinja")}
    path = shipped.get(str(name)) or user_path(name)
    if not path.exists():
        raise OptionError(f"there is no chat template {name!r}; give a Jinja file, or {' or '.join(shipped)}")
    text = read_text(path)
    is_jinja = re.search("{[{%]", text) and '"chat_template"' not in text
    is_json = path.suffix.lower() == ".json" or (re.match(r'\s*\{\s*"', text) and not is_jinja)
    template = _from_json(text, path) if is_json else text
    for source in template.values() if isinstance(template, dict) else [template]:
        if not source.strip():
            raise OptionError(f"the chat template {path} is empty")
        try:
            compile_template(source)
        except TemplateSyntaxError as error:
            raise OptionError(f"the chat template {path}, line {error.lineno}: {error.message}") from None
        except TemplateLimitError as error:
            raise OptionError(f"the chat template {path} {error}") from None
        if "messages" not in source:
            raise OptionError(f"{path} is no chat template, since it never uses `messages`; give a Jinja file")
    return template


def template_source(model: Checkpoint) -> str:
    """All of them, if the model has several."""
    template = model.tokenizer.chat_template
    return "\n".join(template.values()) if isinstance(template, dict) else str(template or "")


def _from_json(text: str, path: Path) -> str | dict[str, str]:
    try:
        found = json.loads(text)["chat_template"]
        named = {one["name"]: one["template"] for one in found} if isinstance(found, list) else found
    except (ValueError, RecursionError) as error:
        raise OptionError(f"the chat template {path} is not valid JSON: {error}") from None
    except (KeyError, TypeError):
        named = None
    if isinstance(named, str) or (isinstance(named, dict) and {*map(type, named.values())} == {str}):
        return named
    raise OptionError(f'{path} is JSON with no "chat_template" in it; give a Jinja file, such as chat_template.jinja')
