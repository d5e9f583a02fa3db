"""`/tokenize` and `/detokenize`, in the shapes of both vLLM and llama.cpp."""

from typing import Any

from forerun.sampling import SamplingParams
from forerun.server.bodies import Request, Tokens, rename
from forerun.server.chat import chat_prompt
from forerun.server.errors import ApiError
from forerun.server.protocols.base import Protocol, Route
from forerun.server.protocols.openai.envelope import error_body
from forerun.server.protocols.openai.requests import Conversation
from forerun.server.reply import Fields
from forerun.server.served_model import ServedModel
from forerun.text.prompts import check_unicode, encode_prompt


class TokenizeRequest(Conversation):
    prompt: str | None = None
    add_special_tokens: bool = True
    with_pieces: bool = False
    return_token_strs: bool = False

    UNSUPPORTED = {"parse_special": (True,)}
    OTHER_NAMES = ("content", "add_special")

    @classmethod
    def normalise(cls, fields: dict[str, Any]) -> dict[str, Any]:
        rename(fields, "add_special", "add_special_tokens")
        if "content" in fields:  # llama.cpp adds none unless it is asked to
            fields.setdefault("add_special_tokens", False)
        rename(fields, "content", "prompt")
        return super().normalise(fields)


class DetokenizeRequest(Request):
    tokens: Tokens


def _tokenize(served: ServedModel, request: TokenizeRequest) -> Fields:
    if (request.prompt is None) == (not request.messages):
        raise ApiError("give either prompt or messages", param="prompt")
    tokenizer = served.checkpoint.tokenizer
    if request.prompt is None:
        tokens = chat_prompt(served, request.job(SamplingParams())).tokens
    else:
        text = check_unicode(served.check_length(request.prompt))
        tokens = tokenizer.encode(text, add_special_tokens=request.add_special_tokens, verbose=False)
    body = {"count": len(tokens), "max_model_len": served.session.max_length, "tokens": tokens}
    if request.return_token_strs:
        body["token_strs"] = list(map(tokenizer.convert_ids_to_tokens, tokens))
    if request.with_pieces:
        pieces = {token: {"id": token, "piece": served.spell(token)[0]} for token in set(tokens)}
        body["tokens"] = [pieces[token] for token in tokens]
    return body


def _detokenize(served: ServedModel, request: DetokenizeRequest) -> Fields:
    tokens = request.tokens and encode_prompt(served.checkpoint, request.tokens)
    text = served.checkpoint.tokenizer.decode(tokens, clean_up_tokenization_spaces=False)
    return {"prompt": text, "content": text}


_ROUTES = [
    Route("POST", "/tokenize", _tokenize, TokenizeRequest),
    Route("POST", "/detokenize", _detokenize, DetokenizeRequest),
]
PROTOCOL = Protocol(("/tokenize", "/detokenize"), _ROUTES, error_body)
