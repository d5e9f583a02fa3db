"""One choice of one request, as the engine and the drafters see it."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

from forerun.errors import DrafterError
from forerun.sampling import Sampler, SamplingParams
from forerun.sampling.thinking import ThinkingBudget
from forerun.structured.grammar import Grammar
from forerun.vision.placeholders import Placeholders, cache_keys, without_images


@dataclass
class Stats:
    """What a completion cost. `len(token_ids) - 1 == target_passes + accepted` always holds."""

    target_passes: int = 0  # after the first token
    drafted: int = 0  # draft tokens that the target checked
    accepted: int = 0  # draft tokens that each saved a pass
    drafted_by_source: dict[str, int] = field(default_factory=dict)
    accepted_by_source: dict[str, int] = field(default_factory=dict)  # a shared draft token counts once
    cached_tokens: int = 0  # prompt tokens that were not computed again
    dropped_messages: int = 0  # the oldest of the conversation, which did not fit in the context
    prefill_seconds: float = 0.0  # until the first token
    decode_seconds: float = 0.0
    draft_seconds: float = 0.0  # the drafters' share of decode_seconds
    drafter: str = "none"
    verify: str = "match"
    exact: bool = True

    def add_pass(self, drafted: Iterable[str], accepted: Iterable[str]) -> None:
        """Each gives the source of each of its tokens."""
        self.target_passes += 1
        for source in drafted:
            self.drafted += 1
            self.drafted_by_source[source] = self.drafted_by_source.get(source, 0) + 1
        for source in accepted:
            self.accepted += 1
            self.accepted_by_source[source] = self.accepted_by_source.get(source, 0) + 1

    def add_time(self, seconds: float, drafting: float, is_decoding: bool) -> None:
        if is_decoding:
            self.decode_seconds += seconds
            self.draft_seconds += drafting
        else:
            self.prefill_seconds += seconds

    @property
    def tokens_per_pass(self) -> float:
        return (self.target_passes + self.accepted) / self.target_passes if self.target_passes else 0.0

    @property
    def tokens_per_second(self) -> float:
        return (self.target_passes + self.accepted) / self.decode_seconds if self.decode_seconds else 0.0


def stats_as_json(stats: Stats) -> dict[str, Any]:
    return asdict(stats) | {"tokens_per_pass": stats.tokens_per_pass, "tokens_per_second": stats.tokens_per_second}


class Chat(NamedTuple):
    """The conversation that a prompt was made from."""

    messages: list[dict[str, Any]]  # the content of each is text, in which a marker stands for each picture
    template_kwargs: Mapping[str, Any]
    preamble: str  # what any chat with the same system messages, tools and arguments has before the user's words
    has_tools: bool  # or documents
    text: str  # as the target's template wrote it
    dropped: int = 0  # earlier messages that were left out, so that it fits the context

    @property
    def is_continued(self) -> bool:
        """Whether the reply goes on from the last message."""
        return bool(self.template_kwargs.get("continue_final_message"))


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    chat: Chat | None = None
    images: Placeholders = ()

    @property
    def keys(self) -> list[int]:
        return cache_keys(self.tokens, self.images) if self.images else self.tokens


class _Tokens(list[int]):
    """A list that only its sequence changes. A drafter that did so would change the reply."""

    def _refuse(self, *_: Any, **__: Any) -> Any:
        raise DrafterError("seq.tokens cannot be changed; work on a copy, such as seq.tokens[:]")

    append = extend = insert = remove = pop = clear = sort = reverse = _refuse
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (self[:],)


class Sequence:
    """Drafters may read everything here and use it as a dictionary key. Only the verifier appends."""

    def __init__(
        self,
        prompt: Prompt,
        params: SamplingParams,
        *,
        max_length: int,
        end_tokens: frozenset[int] = frozenset(),
        seed: int = 0,
        choice: int = 0,
        verify: str = "match",
        prediction: list[int] | None = None,
        should_stop: Callable[[int], bool] | None = None,
        grammar: Grammar | None = None,
        budget: ThinkingBudget | None = None,
        scores_prompt: bool = False,
        shared_length: int = 0,
        generates: bool = True,
    ) -> None:
        """`should_stop` is called once for each generated token other than an end token."""
        self.tokens: list[int] = _Tokens(prompt.tokens)  # then the generated ones
        self.prompt_length, self.images = len(prompt.tokens), prompt.images
        # What caches know it by, and what a model that cannot see reads. Without pictures, both are the tokens.
        self.keys = _Tokens(prompt.keys) if self.images else self.tokens
        self.text_tokens = _Tokens(without_images(prompt.tokens, self.images)) if self.images else self.tokens
        self.position_delta = self.images[-1].position_delta if self.images else 0  # of the reply
        self.params, self.chat = params, prompt.chat
        self.generates = generates  # if not, it is no request, and only fills the caches; see `Engine.prefill`
        self.shared_length = shared_length  # of the prompt's start that other chats have too: system prompt and tools
        self.prediction = prediction or []  # the tokens of params.prediction
        self.sampler = Sampler(params, prompt.tokens, end_tokens, seed, choice, verify, grammar, budget)
        self.speculates = params.speculate  # if not, no drafter hears of it
        self.max_length = min(max_length, len(prompt.tokens) + (params.max_tokens or max_length))
        self.end_tokens = end_tokens
        self.sources: list[str | None] = []  # for each generated token, the drafter that saved its pass
        self.token_logprobs: list[float] = []
        self.top_logprobs: list[dict[int, float]] = []
        # For each prompt token after the first: its log-probability, and the likeliest tokens in its place.
        self.prompt_scores: list[tuple[float, dict[int, float]]] = []
        self._scores_prompt = scores_prompt
        self.finish_reason: str | None = None  # "stop", "length", "cancelled" or "error"
        self.error: Exception | None = None
        self.stats = Stats(dropped_messages=prompt.chat.dropped if prompt.chat else 0)
        self.request = -1  # the same number for all that were given to the engine together
        self._should_stop = should_stop

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def room(self) -> int:
        """How many more tokens it may generate."""
        return self.max_length - len(self.tokens)

    @property
    def brings_drafts(self) -> bool:
        """Whether its request has a prediction or a grammar to draft from."""
        return bool(self.prediction or self.sampler.grammar)

    @property
    def first_unscored_row(self) -> int | None:
        """Of the prompt's rows, the first whose logits are still wanted."""
        is_wanted = self._scores_prompt and len(self.prompt_scores) < self.prompt_length - 1
        return len(self.prompt_scores) if is_wanted else None

    def append(self, token: int) -> None:
        list.append(self.tokens, token)
        if self.images:
            list.append(self.keys, token)
            list.append(self.text_tokens, token)
        self.sampler.commit(token)
        if token in self.end_tokens or (self._should_stop and self._should_stop(token)):
            self.finish_reason = "stop"
        elif self.room == 0:
            self.finish_reason = "length"

    def replace_last(self, token: int) -> None:
        """Between steps. No cache has that token yet, and a drafter that has read it only drafts less well."""
        self.sampler.retract(list.pop(self.tokens))
        if self.images:
            list.pop(self.keys)
            list.pop(self.text_tokens)
        self.append(token)

    def fail(self, error: Exception) -> None:
        self.finish_reason, self.error = "error", error
