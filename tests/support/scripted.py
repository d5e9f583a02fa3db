"""Drafters whose guesses a test controls."""

import random

import numpy as np

from forerun.draft import ROOT, BaseDrafter, Draft
from forerun.llm import LLM

from support.tiny import VOCABULARY


class Scripted(BaseDrafter):
    """Drafts nothing. Checks that the engine keeps to the life cycle."""

    def __init__(self):
        self.attached = set()
        self.attachments = 0

    def attach(self, seq, cached):
        assert seq not in self.attached
        self.attached.add(seq)
        self.attachments += 1

    def propose(self, seqs, budgets):
        assert self.attached >= set(seqs)
        return [self.draft(seq, budget) for seq, budget in zip(seqs, budgets, strict=True)]

    def draft(self, seq, budget):
        return Draft()

    def observe(self, step):
        assert self.attached >= {advance.seq for advance in step.advances}

    def release(self, seq):
        self.attached.remove(seq)


def chain(tokens):
    return Draft(tokens, list(range(ROOT, len(tokens) - 1)), [1.0] * len(tokens))


class Oracle(Scripted):
    """Knows these completions, and is right for the first `right` tokens of each chain."""

    def __init__(self, completions, right=1000, length=1000):
        super().__init__()
        self._texts = [completion.prompt_token_ids + completion.token_ids for completion in completions]
        self._right, self._length = right, length

    def future(self, seq, count):
        known = (text[len(seq.tokens) :] for text in self._texts if text[: len(seq.tokens)] == seq.tokens)
        return [*next(known, []), *[7] * count][:count]

    def draft(self, seq, budget):
        future = self.future(seq, min(budget.depth, self._length))
        return chain([(token + (index >= self._right)) % VOCABULARY for index, token in enumerate(future)])


class Thicket(Oracle):
    """Hides some of the truth in a random tree, behind wrong siblings that score higher."""

    def __init__(self, completions, seed=0):
        super().__init__(completions)
        self._random = random.Random(seed)

    def draft(self, seq, budget):
        future = self.future(seq, self._random.randint(0, 6))
        tokens, parents, tip = [], [], ROOT
        for token in future:
            for _ in range(self._random.randint(0, 3)):
                # Decoys reuse the text's tokens, so that a penalty which saw them would show.
                decoy = self._random.choice([*future, *seq.tokens[-4:]])
                parents.append(self._random.choice([tip, self._random.randint(ROOT, len(tokens) - 1)]))
                tokens.append(decoy if decoy != token else (token + 1) % VOCABULARY)
            tokens.append(token)
            parents.append(tip)
            tip = len(tokens) - 1
        return Draft(tokens, parents, [1 - node / 100 for node in range(len(tokens))])


class Garbage(Scripted):
    """Random tokens in random trees, with repeated siblings, senseless scores and no regard for the budget."""

    def __init__(self, seed=0):
        super().__init__()
        self._random = random.Random(seed)

    def draft(self, seq, budget):
        nodes = range(self._random.randint(0, 40))
        return Draft(
            [self._random.choice([0, 256, self._random.randrange(VOCABULARY)]) for _ in nodes],
            [self._random.randint(ROOT, node - 1) for node in nodes],
            [self._random.random() for _ in nodes],
        )


def result(completion):
    """Everything that speculation must leave alone. Floats are compared exactly."""
    return {name: value for name, value in vars(completion).items() if name != "stats"}


def results(completions):
    return [result(completion) for completion in completions]


def assert_idle(llm):
    scheduler = (llm.session if isinstance(llm, LLM) else llm).engine.scheduler
    assert (len(scheduler.running), len(scheduler.waiting), scheduler.cache.pages_in_use) == (0, 0, 0)


class EveryOutcome:
    """A generator that replays a list of choices, and notes the alternatives to any that lie beyond it."""

    def __init__(self, script, alternatives):
        self.script, self.alternatives, self.at, self.chance = list(script), alternatives, 0, 1.0

    def draw(self, weights):
        if self.at == len(self.script):
            first, *others = np.flatnonzero(weights).tolist()
            self.alternatives += [[*self.script, other] for other in others]
            self.script.append(first)
        choice, self.at = self.script[self.at], self.at + 1
        self.chance *= weights[choice] / sum(weights)
        return choice

    def flip(self, chance):
        return bool(self.draw([1 - min(chance, 1), min(chance, 1)]))
