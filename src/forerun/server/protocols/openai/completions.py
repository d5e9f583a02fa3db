"""`/v1/completions`."""

from collections.abc import Callable
from functools import cache, partial

from forerun.frontend.request import RequestOptions, RequestState
from forerun.server import limits
from forerun.server.errors import ApiError
from forerun.server.protocols.openai.envelope import Envelope, Names
from forerun.server.protocols.openai.requests import CompletionRequest, Prompt
from forerun.server.reply import Fields
from forerun.server.runner import Update
from forerun.server.served_model import ServedModel, finite
from forerun.text import Detokenizer, encode_prompt

Echo = tuple[str, list[int]]  # the prompt's text, and where each of its tokens starts
Scored = tuple[int, int, tuple[float, dict[int, float]] | None]  # a token, its start, and its scores


def prepare_completion(served: ServedModel, request: CompletionRequest) -> Envelope:
    if request.best_of not in (None, request.n):
        raise ApiError("best_of is not supported, unless it equals n", param="best_of")
    scores_prompt = request.echo and request.logprobs is not None
    if scores_prompt and served.session.target.speculation == "none":
        raise ApiError("this model cannot give the logprobs of a prompt; leave out echo", param="echo")
    # With no tokens wanted, the prompt's pass still gives one, which is dropped.
    only_echoes = request.echo and request.max_tokens == 0
    params = (request.model_copy(update={"max_tokens": 1}) if only_echoes else request).own_params(
        logprobs=request.logprobs
    )
    prompts = request.prompts
    size = sum(len(one.encode(errors="replace")) for one in prompts if isinstance(one, str))
    if len(prompts) > 1 and size > limits.MAX_PROMPTS_BYTES:
        message = f"the prompts have {size} bytes together, and the limit is {limits.MAX_PROMPTS_BYTES}"
        raise ApiError(f"{message}; send several requests", param="prompt")
    options = RequestOptions(request.is_strict, not request.skip_special_tokens, scores_prompt)
    if request.suffix:
        if request.echo or not isinstance(prefix := request.prompt if len(prompts) > 1 else prompts[0], str):
            raise ApiError("a suffix goes only with one prompt, as text, and without echo", param="suffix")
        choices = served.infill_choices(tokens := [served.infill_prompt(prefix, request.suffix)], params, options)
    else:
        checked = (served.check_length(one) if isinstance(one, str) else one for one in prompts)
        choices = served.choices(tokens := [encode_prompt(served.checkpoint, one) for one in checked], params, options)
    # Each is made when its prompt has been computed.
    echoes = [
        cache(partial(_echo, served, *pair)) if request.echo else None for pair in zip(prompts, tokens, strict=True)
    ]
    writers = [TextWriter(served, choice, echoes[at // request.n], only_echoes) for at, choice in enumerate(choices)]
    return Envelope(
        writers, request, served.name_for(request.model), Names("cmpl", "text_completion", "text_completion")
    )


def _echo(served: ServedModel, prompt: Prompt, tokens: list[int]) -> Echo:
    read = Detokenizer(served.checkpoint.tokenizer, [], (), 0, hidden=())
    for token in tokens:
        read.push(token)
    text = prompt if isinstance(prompt, str) else read.text
    added = max(len(read.text) - len(text), 0)  # by the tokenizer's start token
    return text, [min(max(end - added, 0), len(text)) for end in [0, *read.token_ends[:-1]]]


class TextWriter:
    def __init__(
        self, served: ServedModel, choice: RequestState, echo: Callable[[], Echo] | None, only_echoes: bool
    ) -> None:
        self.choice, self._served, self._echo, self._only_echoes = choice, served, echo, only_echoes
        self._entries: list[Fields] = []
        self._tokens = 0

    def opening(self) -> list[Fields]:
        return []

    def write(self, update: Update) -> tuple[list[Fields], Fields]:
        seq, chunk = self.choice.seq, update.chunk
        text = ""
        scored: list[Scored] = []
        if self._echo and not self._entries:
            text, starts = self._echo()
            scored += zip(seq.tokens, starts, [None, *seq.prompt_scores], strict=False)
        if not self._only_echoes:
            text += chunk.text
            if seq.params.logprobs is not None:
                for at, token in enumerate(chunk.token_ids, self._tokens):
                    start = len(self._echo()[0] if self._echo else "") + (
                        at and self.choice.detokenizer.token_ends[at - 1]
                    )
                    scored.append((token, start, (seq.token_logprobs[at], seq.top_logprobs[at])))
            self._tokens += len(chunk.token_ids)
        reason = "length" if self._only_echoes else chunk.completion and chunk.completion.finish_reason
        logprobs = None if seq.params.logprobs is None else self._logprobs(scored)
        self._entries.append({"text": text, "logprobs": logprobs, "finish_reason": reason})
        return self._entries[-1:], {}

    def whole(self) -> Fields:
        whole = self._entries[-1] | {"text": "".join(entry["text"] for entry in self._entries)}
        if whole["logprobs"]:
            whole["logprobs"] = {
                name: [value for entry in self._entries for value in entry["logprobs"][name]]
                for name in whole["logprobs"]
            }
        return whole

    def counts(self) -> tuple[int, int]:
        return self._tokens, 0

    def _logprobs(self, scored: list[Scored]) -> Fields:
        """As at OpenAI, the token itself is always among the likeliest."""
        columns: Fields = {"tokens": [], "text_offset": [], "token_logprobs": [], "top_logprobs": []}
        for token, start, score in scored:
            columns["tokens"].append(self._served.spell(token)[0])
            columns["text_offset"].append(start)
            columns["token_logprobs"].append(score and finite(score[0]))
            likeliest = (score[1] | {token: score[0]}).items() if score else ()
            columns["top_logprobs"].append({self._served.spell(one)[0]: finite(x) for one, x in likeliest} or None)
        return columns
