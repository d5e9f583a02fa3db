"""`dflash:ID`: one pass gives logits for every depth, and a tree grows best-first over them, as in DDTree."""

from dataclasses import replace

import numpy as np

from forerun.draft import Budget, DrafterContext, Sequence, Step
from forerun.drafters.block.backbone import Backbone
from forerun.drafters.block.layouts import Layout, read_layout
from forerun.drafters.block.transitions import CandidateSelector, MarkovHead, Transition
from forerun.drafters.heads.base import Head, head_rows, project_by
from forerun.drafters.heads.drafter import FeatureDrafter
from forerun.drafters.heads.files import HeadFiles
from forerun.drafters.heads.identity import Identity
from forerun.drafters.method import WeightOptions
from forerun.drafters.search.base import TreeSearch
from forerun.drafters.search.depth import UsefulDepth
from forerun.ops import Span
from forerun.ops.arrays import Array, to_float32
from forerun.tree import ROOT

# The chance of acceptance is learnt while decoding, so a confidence head is not run.
_UNUSED = (
    "verifier_norm.weight",
    "verifier_lm_head.weight",
    "confidence_head.proj.weight",
    "confidence_head.proj.bias",
)


def build(argument: str, context: DrafterContext, options: WeightOptions) -> "BlockDrafter":
    target, backend, files = context.target, context.target.backend, HeadFiles(argument, "dflash")
    plan, vocabulary = options.plan(context.target), target.spec.vocabulary
    with files.config_errors():
        layout = read_layout(files, target.spec)
        hidden, settings = layout.spec.hidden, layout.options
        made_for = Identity(layout.made_for, settings.get("target_hidden_size") or hidden)
        files.check_target(target, made_for._replace(layers=settings.get("num_target_layers")))
        tokens = files.draft_tokens(vocabulary)
        sizes = vocabulary, vocabulary if tokens is None else len(tokens)
        if files.has("lm_head.weight") or hidden != target.spec.hidden:
            weights: Array = files.tensor("lm_head.weight", sizes[1], hidden)
        else:
            weights = head_rows(target.embeddings().head, tokens)
        if (multiplier := settings.get("output_multiplier") or 1) != 1:
            weights = to_float32(weights[:]) * np.float32(multiplier)
        readout = project_by(plan, weights, float(settings.get("final_logit_softcapping") or 0)).readout(backend)
        transition: Transition | None = None
        if files.has("markov_head.markov_w1.weight") or settings.get("markov_rank"):
            transition = MarkovHead(files, plan, sizes)
        elif files.has("candidate_selector.hidden_projection.weight") or settings.get("selector_rank"):
            transition = CandidateSelector(files, backend, files.setting("selector_top_k", 16, settings), sizes, hidden)
        backbone = Backbone(files, layout, context, plan)
        files.check_all_read(harmless=_UNUSED)
    return BlockDrafter(
        Head(False, layout.taps, [readout], [backbone], tokens=tokens), backbone, layout, transition, context
    )


class BlockDrafter(FeatureDrafter):
    def __init__(
        self, head: Head, backbone: Backbone, layout: Layout, transition: Transition | None, context: DrafterContext
    ) -> None:
        super().__init__(head, context)
        self._backbone, self._layout, self._transition = backbone, layout, transition
        self._depth = UsefulDepth(layout.block - layout.first_draft_row)
        self._first_rows: dict[Sequence, int] = {}  # of these two, which have a row for each depth of each sequence
        self._logits: Array = None
        self._states: Array = None

    def observe(self, step: Step) -> None:
        super().observe(step)
        self._depth.observe(step)

    def _start_trees(self, budgets: dict[Sequence, Budget]) -> dict[Sequence, TreeSearch]:
        block, first = self._layout.block, self._layout.first_draft_row
        searches, spans, rows, self._first_rows = {}, list[Span](), list[int](), {}
        for seq in self._cache.read(list(budgets)):
            [slots], depth = self._cache[seq].slots, self._depth.within(budgets[seq])
            if self._backbone.cache.reserve(slots, slots.length + block):
                # Every row runs, since it changes the others. Only the useful depths go through the LM head.
                self._first_rows[seq] = len(rows)
                rows += range(block * len(spans) + first, block * len(spans) + first + depth)
                tokens = seq.tokens[-1:] + [self._layout.mask_token] * (block - 1)
                spans.append(slots.span(tokens, slots.length, (), block, seq.position_delta))
                searches[seq] = self._new_search(seq, replace(budgets[seq], depth=depth), len(budgets))
        if spans:
            self._states = self._backbone.run_blocks(spans)[rows]
            self._logits = self._head.readouts[0](self._states)
        return searches

    def _has_room(self, seq: Sequence, nodes: int) -> bool:
        return True

    def _expand(self, frontiers: dict[Sequence, list[int]]) -> Array:
        rows, previous = [], []
        for seq, nodes in frontiers.items():
            search = self._searches[seq]
            rows += [self._first_rows[seq] + len(search.branch(node)) for node in nodes]
            previous += [seq.tokens[-1] if node == ROOT else search.tree.tokens[node] for node in nodes]
        if self._transition is None:
            return self._logits[rows]
        return self._transition(self._logits[rows], self._states[rows], previous)
