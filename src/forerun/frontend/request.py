"""Makes a sequence from a prompt and its parameters."""

import bisect
import secrets
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

from forerun.errors import OptionError, PromptLengthError
from forerun.frontend.defaults import ModelDefaults
from forerun.loader import Checkpoint
from forerun.outputs import Chunk, Completion
from forerun.replies.dialect import reasoning_form_of, thinking_after
from forerun.replies.reply_format import ReplyFormat
from forerun.replies.reply_grammar import lark_of
from forerun.sampling import SamplingParams
from forerun.sampling.thinking import ThinkingBudget, as_bytes
from forerun.sequence import Prompt, Sequence
from forerun.structured.gbnf import gbnf_rule
from forerun.structured.grammar import Grammar, choice_rule, regex_rule
from forerun.structured.rules import checked_rule, schema_rule
from forerun.structured.sandbox import Sandbox
from forerun.text import Detokenizer, encode_prediction
from forerun.text.prompts import shared_length
from forerun.text.special_tokens import MARK, encode_marked
from forerun.utils.log import notice_once

_Value = TypeVar("_Value")


class RequestOptions(NamedTuple):
    """What the server asks of a reply, beyond its parameters."""

    is_strict: bool = True  # a schema that cannot be wholly enforced is refused
    shows_special: bool = False  # special tokens are spelt out in the text
    scores_prompt: bool = False
    ends_at: Callable[[str], int | None] | None = None  # given the text after each token, it says where to end it


class Request(NamedTuple):
    """A prompt, with all that its replies must keep to."""

    prompt: Prompt
    params: SamplingParams
    reply_format: ReplyFormat
    options: RequestOptions

    @property
    def grammar_key(self) -> tuple[int, str]:
        """The formats of one call's prompts differ only by their parameters, and by whether a thought may follow."""
        return id(self.params), self.reply_format.thinking


class SharedWork:
    """What the prompts of one call need only once. Parameters are known by their ids, and must outlive this."""

    def __init__(self) -> None:
        self._done: dict[Any, Any] = {}

    def once(self, key: Any, make: Callable[[], _Value]) -> _Value:
        if key not in self._done:
            self._done[key] = make()
        done: _Value = self._done[key]
        return done


class RequestState:
    """One reply in the making."""

    def __init__(
        self,
        model: Checkpoint,
        request: Request,
        turn_ends: Collection[int],
        hidden: Collection[int] | None,
        **arguments: Any,
    ) -> None:
        prompt, params, self.reply_format, options = request
        self._turn_ends = turn_ends
        self.detokenizer = text = Detokenizer(
            model.tokenizer, prompt.tokens, params.stop or (), params.min_tokens or 0, hidden, options.ends_at
        )
        self.seq = Sequence(prompt, params, should_stop=text.push, scores_prompt=options.scores_prompt, **arguments)

    @property
    def has_ended_its_turn(self) -> bool:
        """And was not stopped by something that the request set."""
        return self.seq.finish_reason == "stop" and self.seq.tokens[-1] in self._turn_ends

    def chunk(self, sent_tokens: int, sent_text: int, completion: Completion | None = None) -> Chunk:
        """What is new since that many generated tokens and characters were sent."""
        text = self.detokenizer.text if completion else self.detokenizer.certain_text
        ends = self.detokenizer.token_ends
        pieces, at = [], sent_text
        for token in range(bisect.bisect(ends, sent_text), len(ends)):
            end = len(text) if token == len(ends) - 1 else min(ends[token], len(text))
            if end > at:
                pieces.append((text[at:end], self.seq.sources[token]))
                at = end
        if at < len(text):  # the reply ended within a character
            pieces.append((text[at:], None))
        tokens = self.seq.tokens[self.seq.prompt_length + sent_tokens :]
        return Chunk(text=text[sent_text:], token_ids=tokens, pieces=pieces, completion=completion)


def _hidden_tokens(model: Checkpoint, markers: Collection[str]) -> frozenset[int] | None:
    """None is all the special ones."""
    if not markers:
        return None
    added = model.tokenizer.added_tokens_decoder
    return frozenset(id_ for id_, token in added.items() if token.special and token.content not in markers)


def format_after(model: Checkpoint, prompt: Prompt) -> ReplyFormat:
    """Free text, after a thought if the model may have one there."""
    form = reasoning_form_of(model)
    if form is None:
        return ReplyFormat()
    if chat := prompt.chat:
        text, continued = chat.text, chat.messages[-1]["content"] if chat.is_continued else None
    else:
        text = str(model.tokenizer.decode(prompt.tokens))
        continued = text if text.rfind(form.start) > text.rfind(form.end) else None
    return ReplyFormat(form, thinking_after(form, text, continued))


def answer_rule(params: SamplingParams, sandbox: Sandbox, strict: bool = True) -> str | None:
    """What the parameters say the reply must look like, as the right side of a Lark rule."""
    if params.json_schema is not None:
        return schema_rule("the schema", params.json_schema, sandbox, strict=strict)
    if params.grammar is not None:
        return checked_rule("the grammar", gbnf_rule(params.grammar), sandbox)
    if params.regex is not None:
        return checked_rule("the pattern", regex_rule(params.regex), sandbox)
    return checked_rule("the list of choices", choice_rule(params.choice), sandbox) if params.choice else None


def text_request(
    model: Checkpoint, tokens: list[int], params: SamplingParams, options: RequestOptions, shared: SharedWork
) -> Request:
    """To continue raw text, which is read for a thought only if the request has a budget for one."""
    prompt = Prompt(tokens)
    reply_format = ReplyFormat() if params.thinking_token_budget is None else format_after(model, prompt)
    reply_format.answer = shared.once(
        ("rule", id(params)), lambda: answer_rule(params, Sandbox(params.cache_salt), options.is_strict)
    )
    return without_unasked_thought(model, Request(prompt, params, reply_format, options))


def without_unasked_thought(model: Checkpoint, request: Request) -> Request:
    """Programs parse the whole text of a reply to a schema, so it has a thought only if they ask for one.

    Otherwise the header of the answer, if there is one, goes at the end of the prompt.
    """
    prompt, params, reply_format, _ = request
    if not (reply_format.answer and reply_format.thought) or params.thinking_token_budget:
        return request
    if params.thinking_token_budget is None:
        notice_once(
            "the whole reply must fit the schema or pattern, so it has no reasoning; reasoning_effort allows it"
        )
    if reply_format.answer_starts and prompt.chat:
        prompt = replace(prompt, tokens=prompt.tokens + encode_marked(model.tokenizer, reply_format.answer_starts[0]))
    return request._replace(prompt=prompt, reply_format=replace(reply_format, thinking="done"))


def make_choices(
    model: Checkpoint,
    defaults: ModelDefaults,
    max_length: int,
    verify: str,
    request: Request,
    shared: SharedWork,
    alike: int,
) -> list[RequestState]:
    """`alike` requests of its call have the same `grammar_key`."""
    prompt, given, reply_format, options = request
    if (length := len(prompt.tokens)) >= max_length:
        remedy = ", or raise max_model_len or kv_cache_gb" if max_length < model.spec.max_positions else ""
        raise PromptLengthError(
            f"the prompt has {length} tokens and leaves no room within the limit of {max_length}; shorten it{remedy}"
        )
    params, end_tokens, prediction = shared.once(id(given), lambda: _filled(model, defaults, given))
    seed = secrets.randbits(128) if params.seed is None else params.seed
    budget = _budget(model, defaults, reply_format, params.thinking_token_budget)
    markers, common = frozenset(reply_format.markers), shared_length(model, prompt)
    hidden = () if options.shows_special else shared.once(markers, lambda: _hidden_tokens(model, markers))
    grammars = shared.once(request.grammar_key, lambda: _grammars(defaults, params, reply_format, params.n * alike))
    return [
        RequestState(
            model,
            request._replace(params=params),
            defaults.end_tokens,
            hidden,
            max_length=max_length,
            end_tokens=end_tokens,
            seed=seed,
            choice=choice,
            verify=verify,
            prediction=prediction,
            grammar=grammars.pop(),
            budget=budget,
            shared_length=common,
        )
        for choice in range(params.n)
    ]


def _filled(
    model: Checkpoint, defaults: ModelDefaults, params: SamplingParams
) -> tuple[SamplingParams, frozenset[int], list[int]]:
    """With the model's defaults. Then the tokens that end a reply, and those of the prediction."""
    for name in ("stop_token_ids", "logit_bias"):
        if (token := max(getattr(params, name) or [0])) >= model.spec.vocabulary:
            raise OptionError(f"{name} has token id {token}; this model's run from 0 to {model.spec.vocabulary - 1}")
    params = defaults.fill(params)
    end_tokens = frozenset(params.stop_token_ids or ()) | (frozenset() if params.ignore_eos else defaults.end_tokens)
    return params, end_tokens, encode_prediction(model, params.prediction)


def _budget(
    model: Checkpoint, defaults: ModelDefaults, reply_format: ReplyFormat, tokens: int | None
) -> ThinkingBudget | None:
    if tokens is None or tokens < 0:
        return None
    if reply_format.reasoning is None:
        notice_once(f"thinking_token_budget is ignored, since the chat template of {model.name} has no reasoning")
    if (form := reply_format.thought) is None:
        return None
    closing = encode_marked(model.tokenizer, MARK + form.padding + form.end)  # as in the middle of a text
    has_begun = reply_format.thinking == "begun"
    markers = reply_format.in_thought(as_bytes), reply_format.after_thought(as_bytes)
    return ThinkingBudget(tokens, form.start, form.end, closing, defaults.token_bytes.spelling, has_begun, *markers)


def _grammars(
    defaults: ModelDefaults, params: SamplingParams, reply_format: ReplyFormat, copies: int
) -> list[Grammar] | list[None]:
    if not reply_format.needs_grammar:
        return [None] * copies
    if params.ignore_eos:
        raise OptionError("ignore_eos cannot go with a schema, a pattern or tools, which say where a reply ends")
    lark = lark_of(reply_format, defaults.vocabulary)
    return defaults.vocabulary.compile(lark, copies, params.stop_token_ids or (), params.cache_salt)
