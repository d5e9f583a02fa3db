"""Multi-token prediction: sequential modules, and parallel heads on the trunk. docs/heads.md lists the layouts."""

import functools
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from forerun.draft import BaseDrafter, DrafterContext
from forerun.drafters.heads.assistant import AssistantDrafter, is_assistant
from forerun.drafters.heads.base import Head, NativeStage, head_rows, project_by, target_projection
from forerun.drafters.heads.cut_vocabulary import CutVocabularyDrafter, frequent_tokens
from forerun.drafters.heads.drafter import HeadDrafter
from forerun.drafters.heads.files import HeadFiles
from forerun.drafters.heads.identity import Identity, check_made_for, identity_of
from forerun.drafters.method import WeightOptions
from forerun.errors import DrafterError, OptionError, check_integer
from forerun.loader import Checkpoint
from forerun.loader.families import FAMILIES, decoder_spec
from forerun.loader.gguf.checkpoint import GgufCheckpoint
from forerun.loader.gguf.names import named_file
from forerun.loader.spec import DecoderSpec, module_spec
from forerun.models import Tap
from forerun.models.layers import Layer
from forerun.models.recorder import Recorder
from forerun.models.weight_loader import WeightLoader
from forerun.models.weight_plan import WeightPlan
from forerun.ops.arrays import Array, HostArray
from forerun.utils.imports import require


class _Names(NamedTuple):
    """`{}` is the number of a module."""

    layer: str
    norms: tuple[str, str]  # of the embedding and of the state
    projection: str
    final_norm: str


_NUMBERED = _Names(  # as in DeepSeek-V3, where the numbers go on from the target's layers
    "model.layers.{}.",
    ("model.layers.{}.enorm", "model.layers.{}.hnorm"),
    "model.layers.{}.eh_proj",
    "model.layers.{}.shared_head.norm",
)
_APART = _Names("mtp.layers.{}.", ("mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden"), "mtp.fc", "mtp.norm")


@dataclass(frozen=True, kw_only=True)
class MtpOptions(WeightOptions):
    vocabulary: int | None = None  # how many of the first tokens it usually ranks; 0 is all

    def check(self, method: str) -> None:
        super().check(method)
        if self.vocabulary is not None:
            check_integer("mtp.vocabulary", self.vocabulary, 0)


def build(argument: str, context: DrafterContext, options: MtpOptions) -> BaseDrafter:
    target, plan = context.target, options.plan(context.target)
    files = open_modules(argument, target.checkpoint)
    if is_assistant(files.config):
        if options.vocabulary is not None:
            raise OptionError(f"{files.name} is an assistant with a vocabulary of its own; leave mtp.vocabulary unset")
        return AssistantDrafter(files, context, plan)
    head = load_mtp(files, context, plan, frequent_tokens(target, options.vocabulary))
    if head.tokens is not None:
        return CutVocabularyDrafter(head, context)
    if options.vocabulary and options.vocabulary < target.spec.vocabulary:
        raise OptionError(
            "mtp.vocabulary is only for sequential modules of a native target that does not scale its logits"
        )
    return HeadDrafter(head, context)


def open_modules(name: str, target: Checkpoint) -> HeadFiles | Checkpoint:
    """With no name, the target's own files. Only GGUF is opened as a checkpoint."""
    if not name:
        target.check_in_place()
        return target if target.is_gguf else HeadFiles(target.files or target.name, "mtp")
    paths = named_file(name, None)
    return GgufCheckpoint(name, paths) if paths else HeadFiles(name, "mtp")


def load_mtp(
    files: HeadFiles | Checkpoint,
    context: DrafterContext,
    plan: WeightPlan,
    tokens: HostArray | None = None,
) -> Head:
    """The readouts of native sequential modules have only these `tokens`, if they are given."""
    target, layers = context.target, context.target.spec.layers
    lack = DrafterError(
        f"{files.name} has no modules for multi-token prediction; "
        "give a checkpoint that has, as mtp:ID, or make one with `forerun train mtp`"
    )
    if isinstance(files, Checkpoint):
        if not (count := files.config.get("num_nextn_predict_layers")):
            raise lack
        made_for = Identity(None, files.spec.hidden, files.spec.vocabulary, files.spec.layers)
        check_made_for(files.name, made_for, identity_of(target))
        own = target.decoder.spec if target.decoder and files is target.checkpoint else decoder_spec(files.config)
        modules = WeightLoader(files, module_spec(own), plan)
        return _load_sequential(modules, _NUMBERED, range(layers, layers + count), context, tokens)
    with files.config_errors():
        fields, is_own = files.config.get("text_config") or files.config, files.source is target.checkpoint.files
        files.check_target(
            target, Identity(None, fields.get("hidden_size"), fields.get("vocab_size"), fields.get("num_hidden_layers"))
        )
        numbered = files.count(r"model\.layers\.{}\.") - layers
        declared = max(files.setting(key, 0, fields) for key in ("num_nextn_predict_layers", "num_mtp_layers"))
        if not (declared or numbered > 0 or any("mtp" in one or "extra_heads." in one for one in files.names)):
            raise lack
        spec = _layer_spec({} if is_own else fields, context)
        if spec is None:
            require(f"the family of {files.name}")
            from forerun.drafters.heads.mtp_transformers import load_stages

            place = str(files.source.folder) if is_own else files.name
            stages = load_stages(place, context, plan, max(declared, numbered, 1))
            readouts = [target_projection(context, plan).readout(target.backend)] * len(stages)
            return Head(True, (Tap(layers, normed=True),), readouts, stages)
        if files.setting("mtp_hidden_states_first", False, fields):
            raise DrafterError(f"{files.name} sets mtp_hidden_states_first, which its family's modules do not take")
        modules = WeightLoader(files, spec, plan)
        for root in ("model.", ""):
            if count := files.count(root + r"extra_heads\.{}\."):
                return _load_parallel(files, modules.under(root), count, context)
        names, numbers = _NUMBERED, range(layers, layers + max(numbered, declared, 1))
        if apart := files.count(r"mtp\.layers\.{}\."):
            names, numbers = _APART, range(max(apart, declared))
        head = _load_sequential(modules, names, numbers, context, tokens)
        for prefix in (*map(names.layer.format, numbers), "mtp."):
            files.check_all_read(prefix)
        return head


def _layer_spec(fields: dict[str, Any], context: DrafterContext) -> DecoderSpec | None:
    """From the modules' config, or else from the target. None if the decoder lacks the family."""
    if fields.get("model_type") in FAMILIES:
        return module_spec(replace(decoder_spec(fields), embedding_scale=context.target.embeddings().embedding_scale))
    if (decoder := context.target.decoder) and not fields.get("model_type"):
        return module_spec(decoder.spec)
    return None


def _load_sequential(
    modules: WeightLoader, names: _Names, numbers: range, context: DrafterContext, tokens: HostArray | None
) -> Head:
    files, spec, backend, plan = modules.checkpoint, modules.spec, modules.backend, modules.plan
    stages, readouts = [], []
    shared = functools.cache(lambda: target_projection(context, plan, tokens).readout(backend))
    for number in numbers:
        table, head = (names.layer.format(number) + module for module in ("embed_tokens", "shared_head.head"))
        embedding: Array = context.target.embeddings().embedding
        if files.has(f"{table}.weight"):
            embedding = (
                files.own_embedding(f"{table}.weight", context.target, spec.hidden)
                if isinstance(files, HeadFiles)
                else files.table(table, spec.vocabulary, spec.hidden)
            )
        if files.has(f"{head}.weight"):
            rows = head_rows(files.table(head, spec.vocabulary, spec.hidden), tokens)
            readouts.append(project_by(plan, rows, spec.logit_cap).readout(backend))
        else:
            readouts.append(shared())
        stages.append(_module(modules, names, number, embedding, context))
    return Head(True, (Tap(context.target.spec.layers, normed=True),), readouts, stages, tokens=tokens)


def _module(
    modules: WeightLoader, names: _Names, number: int, embedding: Array, context: DrafterContext
) -> NativeStage:
    spec = modules.spec
    norms = np.stack([modules.norm(name.format(number), spec.hidden).weight for name in names.norms])
    projection = modules.linear([names.projection.format(number)], [spec.hidden], 2 * spec.hidden, has_bias=False)
    layer = Layer(modules.under(names.layer.format(number)))

    def project_input(recorder: Recorder, x: Array) -> None:
        recorder.program.norm_heads(x, norms, spec.norm_eps)
        recorder.program.linear(x, projection.matrix, recorder.states)

    return NativeStage(
        context, spec, [layer], project_input, embedding, modules.norm(names.final_norm.format(number), spec.hidden)
    )


def _load_parallel(files: HeadFiles, modules: WeightLoader, count: int, context: DrafterContext) -> Head:
    """The target's last layer is the first head, and the others read what it reads."""
    spec, target = modules.spec, context.target

    def project_input(recorder: Recorder, x: Array) -> None:
        recorder.program.copy(x, recorder.states)

    layers = [Layer(modules.under(f"extra_heads.{number}.")) for number in range(count)]
    files.check_all_read(f"{modules.prefix}extra_heads.")
    if target.decoder and not files.has(f"{modules.prefix}{spec.names.final_norm}.weight"):
        norm = target.decoder.weights.final_norm
    else:
        norm = modules.norm(spec.names.final_norm, spec.hidden)
    readout = target_projection(context, modules.plan).readout(target.backend, norm, spec.norm_eps)
    stages = [NativeStage(context, spec, [layer], project_input) for layer in layers]
    return Head(False, (Tap(target.spec.layers - 1),), [readout] * count, stages)
