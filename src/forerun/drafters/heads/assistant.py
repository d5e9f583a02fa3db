"""Gemma 4's assistant. Its layers have no keys of their own and read the target's, so it never reads a prompt.

Every draft step stands at the root's position and sees only the text before the root. Nodes are thus independent rows.
"""

from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import numpy as np

from forerun.draft import Budget, DrafterContext, Sequence, Step
from forerun.drafters.heads.base import Recording, head_rows, project_by
from forerun.drafters.heads.files import HeadFiles
from forerun.drafters.heads.identity import Identity, check_made_for, identity_of
from forerun.drafters.search.base import TreeDrafter, TreeSearch
from forerun.drafters.search.calibration import HEAD
from forerun.errors import DrafterError
from forerun.loader import Checkpoint
from forerun.loader.families import decoder_spec
from forerun.loader.spec import DecoderSpec
from forerun.models import Decoder
from forerun.models.base import OUTPUT_STATES
from forerun.models.layers import Layer
from forerun.models.recorder import Recorder
from forerun.models.weight_loader import WeightLoader
from forerun.models.weight_plan import WeightPlan
from forerun.ops import Program, Span
from forerun.ops.arrays import Array, HostArray, concatenate, copy, stack, take_rows, to_float32, to_host
from forerun.tree import ROOT


def is_assistant(config: dict[str, Any]) -> bool:
    return "backbone_hidden_size" in config or str(config.get("model_type")).endswith("_assistant")


class AssistantDrafter(TreeDrafter):
    taps = (OUTPUT_STATES,)

    def __init__(self, files: HeadFiles | Checkpoint, context: DrafterContext, plan: WeightPlan) -> None:
        super().__init__(context, HEAD)
        if (target := context.target.decoder) is None:
            raise DrafterError(f"{files.name} reads its target's cache, so the target must run natively")
        with files.config_errors() if isinstance(files, HeadFiles) else nullcontext():
            self._spec = spec = _assistant_spec(files, target)
            loader = WeightLoader(files, spec, plan)
            self._before = loader.linear(["pre_projection"], [spec.hidden], 2 * target.spec.hidden)
            self._layers = [Layer(loader.under(f"model.layers.{number}."), number) for number in range(spec.layers)]
            self._norm = loader.norm("model.norm", spec.hidden)
            self._after = loader.linear(["post_projection"], [target.spec.hidden], spec.hidden)
            name = "lm_head" if files.has("lm_head.weight") else "model.embed_tokens"
            table = files.table(name, spec.vocabulary, spec.hidden)
            self._readout: Any
            if isinstance(files, HeadFiles) and files.setting("use_ordered_embeddings", False):
                self._readout = _Clusters(files, loader, table)
            else:
                self._readout = project_by(plan, table).readout(target.backend)
            if isinstance(files, HeadFiles):
                files.check_all_read(harmless=("embed_tokens.weight",))
        self._target, self._embedding = target, target.embeddings().embedding
        self._cache, self._slots = context.cache, context.slots
        self._step = Recording(target.backend, self._record)
        self._states: dict[Sequence, dict[int, Array]] = {}  # what the children of each node, and of ROOT, read
        self._roots: dict[Sequence, Array] = {}  # the target's state from which it chose each sequence's last token

    def observe(self, step: Step) -> None:
        super().observe(step)
        for advance in step.advances:
            if len(advance.logits):
                self._roots[advance.seq] = copy(step.taps[OUTPUT_STATES][advance.kept[-1]])

    def release(self, seq: Sequence) -> None:
        super().release(seq)
        self._roots.pop(seq, None)
        self._states.pop(seq, None)

    def _start_trees(self, budgets: dict[Sequence, Budget]) -> dict[Sequence, TreeSearch]:
        self._states = {seq: {} for seq in budgets if seq in self._roots}
        return {seq: self._new_search(seq, budgets[seq], len(budgets)) for seq in self._states}

    def _has_room(self, seq: Sequence, nodes: int) -> bool:
        return True

    def _expand(self, frontiers: dict[Sequence, list[int]]) -> Array:
        keys, tokens, states = [(seq, node) for seq, nodes in frontiers.items() for node in nodes], [], []
        for seq, node in keys:
            tree = self._searches[seq].tree
            tokens.append(seq.tokens[-1] if node == ROOT else tree.tokens[node])
            states.append(self._roots[seq] if node == ROOT else self._states[seq][tree.parents[node]])
        embedded = to_float32(take_rows(self._embedding, tokens)) * np.float32(self._target.spec.embedding_scale)
        spans = [Span([0], self._slots[seq].length - 1, self._slots[seq].pages, outputs=1) for seq, _ in keys]
        outputs = copy(self._step(concatenate([self._backend.asarray(embedded), stack(states)], 1), spans))
        for (seq, node), row in zip(keys, outputs, strict=True):
            self._states[seq][node] = row[self._spec.hidden :]
        logits = self._readout(outputs[:, : self._spec.hidden])
        self._tokens = getattr(self._readout, "tokens", None)
        return logits

    def _record(self, program: Program, x: Array) -> Array:
        """A row of the result is the last state, and then its projection to the target's width."""
        hidden, recorder = self._spec.hidden, Recorder(self._spec, program, self._cache, len(x), position_offset=1)
        program.linear(x, self._before.matrix, recorder.states)
        for layer in self._layers:
            layer.record_mixer(recorder)
            layer.record_mlp(recorder)
        out = program.buffer(len(x), hidden + self._target.spec.hidden)
        program.linear(recorder.norm(recorder.states, self._norm, out[:, :hidden]), self._after.matrix, out[:, hidden:])
        return out


def _assistant_spec(files: HeadFiles | Checkpoint, target: Decoder) -> DecoderSpec:
    """Each layer reads the target's last layer of its own type that has keys."""
    text = {"model_type": "gemma4_text"} | (files.config.get("text_config") or files.config)
    spec = decoder_spec(text | {"num_kv_shared_layers": text["num_hidden_layers"]})
    made_for = Identity(None, files.config["backbone_hidden_size"], spec.vocabulary)
    check_made_for(files.name, made_for, identity_of(target))
    layers, theirs = [], target.spec
    owners = {bool(one.window): n for n, one in enumerate(theirs.each_layer) if one.kv_source is None}
    for number, layer in enumerate(spec.each_layer):
        source, own = owners.get(bool(layer.window)), spec.of_layer(number)
        if (
            not theirs.family.startswith("gemma4")
            or source is None
            or theirs.of_layer(source).head_dim != own.head_dim
            or own.heads % theirs.of_layer(source).kv_heads
        ):
            raise DrafterError(f"layer {number} of {files.name} fits no layer of {target.checkpoint.name}")
        window = min(layer.window, theirs.each_layer[source].window)
        layers.append(layer._replace(kv_source=source, window=window + bool(window)))  # as transformers counts it
    return replace(spec, each_layer=tuple(layers))


class _Clusters:
    """A readout that scores clusters of tokens first, and then only the tokens in the best of them."""

    def __init__(self, files: HeadFiles, loader: WeightLoader, table: Array) -> None:
        count, vocabulary = files.setting("num_centroids", 2048), len(table)
        self._backend, self._kept = loader.backend, min(max(files.setting("centroid_intermediate_top_k", 32), 1), count)
        centroids = loader.tensor("masked_embedding.centroids.weight", count, loader.spec.hidden)
        self._centroids = project_by(WeightPlan(self._backend), centroids).readout(self._backend)
        order = files.check_tokens(
            "token_ordering", files.integers("masked_embedding.token_ordering", vocabulary), vocabulary
        )
        self._members = order.astype(np.int32).reshape(count, -1)
        self._matrices = [loader.plan.matrix([head_rows(table, ids)]) for ids in self._members]
        self.tokens: HostArray | None = None  # of the last logits

    def __call__(self, states: Array) -> Array:
        """Each row gets logits for the clusters that any row has chosen."""
        chosen = np.unique(np.argpartition(to_host(self._centroids(states)), -self._kept)[:, -self._kept :])
        self.tokens, size, program = self._members[chosen].ravel(), self._members.shape[1], self._backend.program()
        logits = program.buffer(len(states), len(chosen) * size)
        for place, cluster in enumerate(chosen):
            program.linear(states, self._matrices[cluster], logits[:, place * size : (place + 1) * size])
        program.run([Span([0], 0, [0])] * len(states))
        return logits
