"""Has the target answer prompts, a full batch at a time, and keeps the hidden states of all that it reads."""

import math
import random
from collections import abc, deque
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from forerun.draft import MAX_SEQUENCES, BaseDrafter, Budget, Draft, Sequence, Step, Tap
from forerun.errors import ModelError, PromptError
from forerun.frontend.session import Session
from forerun.ops.arrays import to_torch
from forerun.ops.threads import torch_threads
from forerun.sampling import SamplingParams
from forerun.text import Conversation, encode_chat, encode_prompt
from forerun.text.conversations import render_conversation
from forerun.text.prompts import with_start_token
from forerun.text.special_tokens import encode_marked
from forerun.text.templates import template_source
from forerun.train.samples import Rows, Samples
from forerun.train.tasks import Exchange, task_about
from forerun.utils.jsonl import text_of
from forerun.utils.log import notice

_REPLY_TOKENS = 192  # many short texts teach more than a few long ones
_OWN_PROMPT_TOKENS = 128
_OWN_OPENING_TOKENS = 24  # with no chat template
_OWN_PROMPT_TEMPERATURE = 1.0
_TASK_SHARE, _RECENT_REPLIES, _LEAST_PASSAGE = 0.3, 64, 80  # of its own prompts; to choose a text from; its tokens
_TEMPERATURE = 0.8  # of every other reply; the rest are greedy
_UNCACHED_EVERY = 8  # texts. A cached prefix gives no states, and a head must also see how texts begin
_HEADER_BYTES = 8000  # of the last two shards
_MARK = "FORERUN-MARK"

# It yields a prompt with its settings, and is sent the tokens that followed.
_Script = abc.Generator[tuple[list[int], SamplingParams], list[int], None]


class Topic(NamedTuple):
    history: Conversation
    turns: abc.Sequence[str]  # the user's
    place: str  # in its file


@dataclass(frozen=True)
class Topics:
    """What the target writes about."""

    topics: abc.Sequence[Topic] = ()
    own_share: float = 1.0  # of prompts that the target writes itself
    raw: bool = False
    seed: int = 0


@dataclass
class _Sample:
    number: int
    script: _Script
    is_prompt: bool = False  # that it is writing
    first: int = 0  # the position of states[0]
    states: list[Tensor] = field(default_factory=list)  # [taps, hidden] for each position


class _Recorder(BaseDrafter):
    """A drafter that drafts nothing."""

    def __init__(self, taps: tuple[Tap, ...]) -> None:
        self.taps = taps
        self.texts: dict[Sequence, _Sample] = {}

    def attach(self, seq: Sequence, cached: int) -> None:
        text = self.texts[seq]
        if not text.first <= cached <= text.first + len(text.states):
            text.first = cached
        del text.states[cached - text.first :]

    def propose(self, seqs: list[Sequence], budgets: list[Budget]) -> list[Draft]:
        return [Draft()] * len(seqs)

    def observe(self, step: Step) -> None:
        states = torch.stack([to_torch(step.taps[tap]) for tap in self.taps], 1).bfloat16()
        for advance in step.advances:
            self.texts[advance.seq].states += states[advance.kept].unbind()


class SampleWriter:
    def __init__(self, session: Session, samples: Samples, topics: Topics) -> None:
        if session.target.speculation == "none":
            raise ModelError(f"{session.checkpoint.name} cannot verify drafts, so a head would be of no use to it")
        self._recorder = _Recorder(samples.taps)
        self._session = session.with_drafter(self._recorder, "rows:1")
        self._model, self._samples, self._topics = session.checkpoint, samples, topics
        self._is_raw = topics.raw or not template_source(self._model)
        if self._is_raw and not topics.raw:
            notice(f"{self._model.name} has no chat template, so it continues the prompts as they are")
        self._order = random.Random(topics.seed).sample(list(topics.topics), len(topics.topics))
        self._longest_prompt = max(self._session.max_length - _REPLY_TOKENS, self._session.max_length // 2)
        self._has_cut = False
        self._recent: deque[Exchange] = deque(maxlen=_RECENT_REPLIES)
        self._most_bytes = 0.0

    def write(self, goes_on: abc.Callable[[], bool], most_bytes: float) -> bool:
        """`goes_on` is asked before each pass. Returns whether it stopped for `most_bytes`."""
        samples, texts, engine = self._samples, self._recorder.texts, self._session.engine
        self._most_bytes, is_full = most_bytes, False
        with torch_threads(1):
            try:
                while not (is_full := sum(len(text.states) for text in texts.values()) >= self._room()) and goes_on():
                    # Unfinished texts are mostly prompt, so a small allowance is shared among few.
                    while len(texts) < min(MAX_SEQUENCES, 2 + self._room() // _REPLY_TOKENS):
                        self._go_on(_Sample(samples.next_text, self._script(samples.next_text)), None)
                        samples.next_text += 1
                    engine.step()
                    for seq in [seq for seq in texts if seq.finish_reason]:
                        if seq.error:
                            raise seq.error
                        self._go_on(texts.pop(seq), seq)
                    if samples.should_flush:
                        samples.flush()
                for seq in engine.scheduler.running:
                    self._keep(texts[seq], seq)
            finally:
                engine.cancel(list(texts))
                texts.clear()
                samples.flush()
        return is_full

    def _room(self) -> int:
        """In rows. A shard's header is counted as a few bytes more for each."""
        row_bytes = 2 * len(self._samples.taps) * self._model.spec.hidden + 16
        return int((self._most_bytes - _HEADER_BYTES) // row_bytes) - self._samples.tokens

    def _go_on(self, text: _Sample, finished: Sequence | None) -> None:
        try:
            script = text.script
            prompt, params = script.send(finished.tokens[finished.prompt_length :]) if finished else next(script)
        except StopIteration:
            assert finished
            self._keep(text, finished)
            return
        if len(prompt) > self._longest_prompt:
            if not self._has_cut:
                self._has_cut = True
                notice(f"of a prompt with more than {self._longest_prompt} tokens, only the end is used")
            prompt, text.states = prompt[-self._longest_prompt :], []
        text.is_prompt = params.temperature == _OWN_PROMPT_TEMPERATURE
        [choice] = self._session.requests([prompt], params)
        self._recorder.texts[choice.seq] = text
        self._session.engine.add([choice.seq])

    def _keep(self, text: _Sample, seq: Sequence) -> None:
        positions = text.first + torch.arange(max(min(len(text.states), self._room()), 0))
        if len(positions) > 1:
            tokens = torch.tensor(seq.tokens, dtype=torch.int32)[positions]
            replies, states = (
                positions >= (math.inf if text.is_prompt else seq.prompt_length - 1),
                torch.stack(text.states[: len(positions)]),
            )
            self._samples.add(Rows(tokens, torch.full_like(tokens, text.number), replies, states))

    def _script(self, number: int) -> _Script:
        topics, rng = self._topics, random.Random(f"{self._topics.seed}/{number}")
        salt = str(number) if number % _UNCACHED_EVERY == 0 else None

        def settings(tokens: int, temperature: float) -> SamplingParams:
            seed = rng.getrandbits(60)
            return SamplingParams(max_tokens=tokens, temperature=temperature, min_p=0.02, seed=seed, cache_salt=salt)

        # A second greedy reply to a prompt would be the same as the first.
        is_own = rng.random() < topics.own_share
        temperature = 0.0 if rng.random() < 0.5 and (is_own or number < len(self._order)) else _TEMPERATURE
        if is_own and self._recent and rng.random() < _TASK_SHARE:
            topic = Topic([], task_about(self._recent, rng), "a prompt about the model's own text")
        elif is_own:
            before, after = self._around_a_prompt()
            written = yield (
                before,
                settings(_OWN_OPENING_TOKENS if self._is_raw else _OWN_PROMPT_TOKENS, _OWN_PROMPT_TEMPERATURE),
            )
            reply = yield before + self._without_end(written) + after, settings(_REPLY_TOKENS, temperature)
            if len(reply) >= _LEAST_PASSAGE and not self._is_raw:
                self._recent.append((self._text(written), self._text(reply)))
            return
        else:
            topic = self._order[number % len(self._order)]
        messages = list(topic.history)
        for turn in topic.turns:
            messages.append({"role": "user", "content": turn})
            reply = yield self._encode(messages, topic.place), settings(_REPLY_TOKENS, temperature)
            messages.append({"role": "assistant", "content": self._text(reply)})

    def _text(self, tokens: list[int]) -> str:
        return self._model.tokenizer.decode(self._without_end(tokens))

    def _without_end(self, tokens: list[int]) -> list[int]:
        return [token for token in tokens if token not in self._session.defaults.end_tokens]

    def _encode(self, messages: Conversation, place: str) -> list[int]:
        try:
            if self._is_raw:
                return encode_prompt(self._model, "".join(str(text_of(one.get("content")) or "") for one in messages))
            return encode_chat(self._model, render_conversation(self._model, messages, {})).tokens
        except PromptError as error:
            raise PromptError(f"{place}: {error}") from None

    def _around_a_prompt(self) -> tuple[list[int], list[int]]:
        """Given the template up to where the user speaks, a chat model writes what a user might ask."""
        if self._is_raw:
            start = self._model.tokenizer.bos_token_id
            return [min(self._session.defaults.end_tokens, default=0) if start is None else start], []
        text = render_conversation(self._model, [{"role": "user", "content": _MARK}], {}).text
        before, _, after = text.partition(_MARK)
        ending = self._model.tokenizer.encode(after, add_special_tokens=False)
        return with_start_token(self._model, encode_marked(self._model.tokenizer, before or "\n")), ending
