"""Drafts with a model that has another tokenizer. It keeps a text of its own, and drafts in the target's tokens."""

import functools
import math

import numpy as np

from forerun._native import CANDIDATES
from forerun.draft import Budget, DrafterContext, Sequence, Step
from forerun.drafters.model.cross_tokenizer.mapping import LOOK_BACK, TokenMapping, Tokens
from forerun.drafters.model.cross_tokenizer.transcript import Transcript
from forerun.drafters.model.cross_tokenizer.tree import DraftPaths, TargetTree
from forerun.drafters.model.draft_model import ModelDrafter
from forerun.drafters.search.base import TreeSearch
from forerun.drafters.search.calibration import OTHER_TOKENIZER
from forerun.models import Model
from forerun.ops import Ranking, open_backend
from forerun.ops.arrays import Array, split, to_host
from forerun.tree import ROOT

_MOST_HEALED = 3  # of the text's last tokens, which a longer token of the draft's may replace
_EXTENSIONS = 4  # such tokens that are kept, at each of those places
# The most children of a path, and the least weight beside the heaviest one's. Noise can favour an unlikely token.
_GREEDY, _SAMPLING = (10, 0.02), (16, 0.002)
_USUAL_LOGIT = 15.0  # of the best token, which matters only to a repetition penalty
_LEAST_WEIGHT = 1e-9  # of the heaviest; less is what rounding left of a weight that has moved on


class CrossTokenizerDrafter(ModelDrafter):
    def __init__(self, model: Model, mapping: TokenMapping, context: DrafterContext, window: int | None) -> None:
        super().__init__(model, context, window, OTHER_TOKENIZER)
        self._mapping, self._target = mapping, context.target.checkpoint
        self._host = open_backend("cpu", threads=1)
        self._transcripts: dict[Sequence, Transcript] = {}

    def release(self, seq: Sequence) -> None:
        super().release(seq)
        self._transcripts.pop(seq, None)

    def observe(self, step: Step) -> None:
        self._update([advance.seq for advance in step.advances])
        super().observe(step)

    def _text_of(self, seq: Sequence) -> list[int]:
        self._transcripts[seq] = Transcript(seq, self._target, self._model.checkpoint, self._mapping)
        return self._transcripts[seq].tokens

    def _update(self, seqs: list[Sequence]) -> None:
        for seq in seqs:
            self._rewind(self._states[seq], self._transcripts[seq].update())

    def _start_trees(self, budgets: dict[Sequence, Budget]) -> dict[Sequence, TreeSearch]:
        self._update(list(budgets))
        searches = {}
        for seq, budget in budgets.items():
            state = self._states[seq]
            if state.tokens and self._make_room(state):
                chain = self._unsure_tail(state.tokens, max(self._transcripts[seq].settled, state.offset + 1))
                state.trunk = len(state.tokens) - len(chain)
                self._rewind(state, state.trunk - 1)
                if state.slots.pages and self._cache.reserve(state.slots, len(state.tokens) - state.offset):
                    paths = DraftPaths(self._mapping, tuple(seq.tokens[-LOOK_BACK:]), chain)
                    tree = TargetTree(paths, budget, self._prior.child_shares, self._mapping.target.pieces)
                    searches[seq] = TreeSearch(tree, len(seq.tokens))
        return searches

    def _unsure_tail(self, tokens: list[int], least: int) -> list[int]:
        """The last tokens, if the text may have stopped in the middle of one that spans them. This is token healing."""
        draft = self._mapping.draft
        tails = (tokens[start:] for start in range(max(len(tokens) - _MOST_HEALED, least), len(tokens)))
        return next((tail for tail in tails if self._mapping.extensions(draft.join(tail))), [])

    def _grow(self, frontiers: dict[Sequence, list[int]]) -> None:
        trees = {seq: tree for seq in frontiers if isinstance(tree := self._searches[seq].tree, TargetTree)}
        running = {
            seq: list(range(ROOT, trees[seq].paths.chain_length)) if nodes == [ROOT] else nodes
            for seq, nodes in frontiers.items()
        }
        logits = self._run({seq: (trees[seq].paths, nodes) for seq, nodes in running.items()})
        for (seq, nodes), rows in zip(running.items(), split(logits, list(map(len, running.values()))), strict=True):
            paths = trees[seq].paths
            if nodes[0] == ROOT:
                self._heal(paths, rows[:-1])
                nodes, rows = nodes[-1:], rows[-1:]
            count, least = _SAMPLING if seq.params.temperature else _GREEDY
            for path, likeliest in zip(nodes, self._model.backend.likeliest(rows, count), strict=True):
                paths.expand(path, likeliest, least)
            self._searches[seq].rankings = trees[seq].rebuild(functools.partial(self._rank_after, seq), seq.end_tokens)

    def _heal(self, paths: DraftPaths, logits: Array) -> None:
        """Each row is before a token of the chain. Weights are relative to the whole chain's."""
        chain, draft, surprise = paths.tokens[: paths.chain_length], self._mapping.draft, 0.0
        for place in reversed(range(len(chain))):
            if longer := self._mapping.extensions(tail := draft.join(chain[place:])):
                own = to_host(logits[place][[*longer, chain[place]]])
                for best in np.argsort(-own[:-1])[:_EXTENSIONS]:
                    if (odds := float(own[best] - own[-1]) + surprise) > -8:
                        piece = draft.pieces[longer[best]][len(tail) :]
                        paths.add_root(place - 1, longer[best], piece, math.exp(min(odds, 30)))
            if place:
                surprise -= self._model.backend.log_probabilities(logits[place], chain[place], 0)[0]

    def _rank_after(self, seq: Sequence, branch: Tokens, weights: dict[int, float]) -> tuple[Ranking, list[float]]:
        most = max(weights.values())
        kept = {token: weight / most for token, weight in weights.items() if weight > _LEAST_WEIGHT * most > 0}
        logits = np.array([[math.log(share) + _USUAL_LOGIT for share in kept.values()]], np.float32)
        rules = [seq.sampler.draft_rule(branch)]
        [ranking] = (
            self._host.rank_among(logits, np.fromiter(kept, np.int32), rules, CANDIDATES) if kept else [Ranking([], [])]
        )
        return ranking, self._calibration(seq, len(branch)).chances(ranking.scores)
