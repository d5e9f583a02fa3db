"""Where each tensor that the decoder reads lies in a GGUF file."""

from collections.abc import Container, Iterator
from typing import Any, NamedTuple

from forerun.loader.families import decoder_spec
from forerun.loader.spec import DecoderSpec, LayerSpec, MixtureSpec, module_spec

TRANSPOSED = ".transposed"  # marks stacked experts that Ollama's converter left as [experts, inputs, outputs]


class Source(NamedTuple):
    """Some rows of one of the file's tensors, which has the shape `whole`."""

    name: str
    whole: tuple[int, ...]
    first: int
    shape: tuple[int, ...]
    interleaved_dim: int = 0  # of a head, whose rows i and i + dim / 2 the converter has made neighbours
    offset: float = 0.0  # that the converter added
    step: int = 1  # from one of its rows to the next
    is_transposed: bool = False  # each matrix of the whole is [inputs, outputs], and the rows are its outputs


Sources = Iterator[tuple[str, Source]]  # by the original's names


class _Names(NamedTuple):
    """The modules under one prefix of the original's, and one of the file's."""

    spec: DecoderSpec
    file: Container[str]
    ours: str
    theirs: str = ""

    def has(self, theirs: str) -> bool:
        return f"{self.theirs}{theirs}.weight" in self.file

    def under(self, prefix: str) -> "_Names":
        return self._replace(ours=self.ours + prefix)

    def tensor(self, ours: str, theirs: str, *shape: int, offset: float = 0.0) -> Sources:
        """These are whole names. An empty one is a part that the family lacks."""
        if ours:
            yield self.ours + ours, Source(self.theirs + theirs, shape, 0, shape, offset=offset)

    def norm(self, ours: str, theirs: str, size: int | None = None) -> Sources:
        if ours:
            size = size or self.spec.hidden
            yield from self.tensor(f"{ours}.weight", f"{theirs}.weight", size, offset=self.spec.norm_offset)
            yield from self.tensor(f"{ours}.bias" if self.spec.layer_norms else "", f"{theirs}.bias", size)

    def linear(
        self,
        ours: str,
        theirs: str,
        outputs: int,
        inputs: int,
        has_bias: bool = False,
        within: tuple[int, ...] = (),
        dim: int = 0,
    ) -> Sources:
        """`within` is its first row, and the sizes but the last of the larger tensor that it is a part of."""
        first, *rows = within or (0, outputs)
        ours, theirs = self.ours + ours, self.theirs + theirs
        yield f"{ours}.weight", Source(f"{theirs}.weight", (*rows, inputs), first, (outputs, inputs), dim)
        if has_bias:
            yield f"{ours}.bias", Source(f"{theirs}.bias", tuple(rows), first, (outputs,), dim)

    def fusable(self, fused: str, parts: list[tuple[str, str, int]], has_bias: bool = False, dim: int = 0) -> Sources:
        """Matrices on the hidden state that the file may have as one. `dim` is for the first two."""
        first, total = 0, sum(size for *_, size in parts)
        for place, (ours, theirs, size) in enumerate(parts):
            name, within = (fused, (first, total)) if self.has(fused) else (theirs, ())
            yield from self.linear(ours, name, size, self.spec.hidden, has_bias, within, dim * (place < 2))
            first += size


def sources_of(config: dict[str, Any], file: Container[str], interleaves_rope: bool) -> Sources:
    spec = decoder_spec(config)
    names, hidden, whole = spec.names, spec.hidden, _Names(spec, file, "")
    top = whole.under(names.roots[0])
    yield from top.linear(names.embedding, "token_embd", spec.vocabulary, hidden)
    if not spec.tied_embeddings:
        yield from whole.linear(names.heads[0], "output", spec.vocabulary, hidden)
    if names.positions:
        yield from top.linear(names.positions, "position_embd", spec.max_positions, hidden)
    yield from top.norm(
        names.final_norm, "token_embd_norm" if top.has("token_embd_norm") and spec.state else "output_norm"
    )
    if width := spec.per_layer_width * spec.layers:
        yield from top.linear("embed_tokens_per_layer", "per_layer_token_embd", spec.vocabulary, width)
        yield from top.linear("per_layer_model_projection", "per_layer_model_proj", width, hidden)
        yield from top.norm("per_layer_projection_norm", "per_layer_proj_norm", spec.per_layer_width)
    if width := config.get("backbone_hidden_size", 0):  # of an assistant's target
        yield from whole.linear("pre_projection", "nextn.pre_projection", hidden, 2 * width)
        yield from whole.linear("post_projection", "nextn.post_projection", width, hidden)

    def block(number: int, sizes: DecoderSpec) -> _Names:
        return _Names(sizes, file, top.ours + names.layer.format(number), f"blk.{number}.")

    modules = range(spec.layers, spec.layers + config.get("num_nextn_predict_layers", 0))
    if not modules or "blk.0.attn_norm.weight" in file:  # a file may have the modules alone
        for number, layer in enumerate(spec.each_layer):
            yield from _layer(block(number, spec.of_layer(number)), layer, interleaves_rope)
    for number in modules:
        own = block(number, module_spec(spec).of_layer(0))
        yield from _layer(own, own.spec.each_layer[0], interleaves_rope)
        yield from own.linear("eh_proj", "nextn.eh_proj", hidden, 2 * hidden)
        for module in ("enorm", "hnorm", "shared_head.norm"):
            yield from own.norm(module, f"nextn.{module.replace('.', '_')}")
        for module in ("embed_tokens", "shared_head.head"):
            if own.has(name := f"nextn.{module.replace('.', '_')}"):
                yield from own.linear(module, name, spec.vocabulary, hidden)


def _layer(block: _Names, layer: LayerSpec, interleaves_rope: bool) -> Sources:
    spec, names = block.spec, block.spec.names
    is_renamed = not names.after_attention_norm and block.has("post_attention_norm") and not block.has("ffn_norm")
    yield from block.norm(names.attention_norm, "attn_norm")
    yield from block.norm(names.after_attention_norm, "post_attention_norm")
    yield from block.norm(names.mlp_norm, "post_attention_norm" if is_renamed else "ffn_norm")
    yield from block.norm(names.after_mlp_norm, "post_ffw_norm")
    yield from block.tensor(names.layer_scalar, "layer_output_scale.weight", 1)
    if layer.mixer == "attention":
        yield from _attention(block, layer, spec.head_dim * interleaves_rope)
    else:
        yield from _MIXERS[layer.mixer](block)
    if layer.mixture:
        yield from _mixture(block, layer.mixture)
    if not layer.mixture or layer.mixture.is_beside_mlp:
        first_names = ("ffn_gate", "ffn_up")[-len(names.mlp_in) :]  # if there is one, it holds any gate too
        size = spec.intermediate * (1 + spec.gated) // len(first_names)
        for module, name in zip(names.mlp_in, first_names, strict=True):
            yield from block.linear(module, name, size, spec.hidden, spec.mlp_bias)
        yield from block.linear(names.mlp_out, "ffn_down", spec.hidden, spec.intermediate, spec.mlp_bias)
    if width := spec.per_layer_width:
        yield from block.linear("per_layer_input_gate", "inp_gate", width, spec.hidden)
        yield from block.linear("per_layer_projection", "proj", spec.hidden, width)
        yield from block.norm("post_per_layer_input_norm", "post_norm")


def _attention(block: _Names, layer: LayerSpec, interleaved_dim: int) -> Sources:
    spec, names = block.spec, block.spec.names
    queries, keys = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
    parts = [(names.qkv[0], "attn_qkv", queries + 2 * keys)]
    if names.qkv[1:]:
        parts = list(
            zip(
                names.qkv,
                ("attn_q", "attn_k", "attn_v"),
                (queries * (1 + spec.attention_gate), keys, keys),
                strict=True,
            )
        )
    norms = list(zip(names.head_norms, ("attn_q_norm", "attn_k_norm"), strict=False))
    if layer.kv_source is not None:  # the first files kept the tensors that such a layer never reads
        parts[1:], norms[1:] = [one for one in parts[1:] if block.has(one[1])], norms[1:] * block.has("attn_k_norm")
    elif layer.keys_are_values:
        del parts[2]
    yield from block.fusable("attn_qkv", parts, spec.qkv_bias, interleaved_dim)
    for module, name in norms:
        yield from block.norm(module, name, spec.head_dim)
    if names.head_gates:
        yield from block.linear(names.head_gates[0], "attn_gate", spec.heads, spec.hidden)
    yield from block.tensor(names.sinks, "attn_sinks.weight", spec.heads)
    yield from block.linear(names.attention_out, "attn_output", spec.hidden, queries, spec.attention_out_bias)


def _latent_attention(block: _Names) -> Sources:
    own, spec, latent = block.under("self_attn."), block.spec, block.spec.latent
    assert latent
    queries, rank = spec.heads * (latent.rope_dim + latent.nope_dim), latent.kv_rank
    if latent.query_rank:
        yield from own.linear("q_a_proj", "attn_q_a", latent.query_rank, spec.hidden)
        yield from own.norm("q_a_layernorm", "attn_q_a_norm", latent.query_rank)
        yield from own.linear("q_b_proj", "attn_q_b", queries, latent.query_rank)
    else:
        yield from own.linear("q_proj", "attn_q", queries, spec.hidden)
    yield from own.linear("kv_a_proj_with_mqa", "attn_kv_a_mqa", spec.head_dim, spec.hidden)
    yield from own.norm("kv_a_layernorm", "attn_kv_a_norm", rank)
    if own.has("attn_kv_b"):  # as in the original, in Ollama's files and llama.cpp's older ones
        yield from own.linear("kv_b_proj", "attn_kv_b", spec.heads * (latent.nope_dim + latent.value_dim), rank)
    if own.has("attn_k_b") or not own.has("attn_kv_b"):
        for part, outputs, inputs in (("k", rank, latent.nope_dim), ("v", latent.value_dim, rank)):
            within = 0, spec.heads, outputs
            yield from own.linear(f"{part}_b_proj", f"attn_{part}_b", spec.heads * outputs, inputs, within=within)
    yield from own.linear("o_proj", "attn_output", spec.hidden, spec.heads * latent.value_dim)


def _gated_delta_net(block: _Names) -> Sources:
    own, state = block.under("linear_attn."), block.spec.state
    assert state
    values, heads = state.heads * state.value_dim, state.heads
    yield from own.fusable(
        "attn_qkv_gate", [("in_proj_qkv", "attn_qkv", state.channels), ("in_proj_z", "attn_gate", values)]
    )
    yield from own.fusable("ssm_beta_alpha", [("in_proj_b", "ssm_beta", heads), ("in_proj_a", "ssm_alpha", heads)])
    yield from own.tensor("conv1d.weight", "ssm_conv1d.weight", state.channels, 1, state.taps)
    yield from own.tensor("A", "ssm_a", heads)
    yield from own.tensor("dt_bias", "ssm_dt.bias", heads)
    yield from own.tensor("norm.weight", "ssm_norm.weight", state.value_dim)
    yield from own.linear("out_proj", "ssm_out", block.spec.hidden, values)


def _short_conv(block: _Names) -> Sources:
    own, state = block.under("conv."), block.spec.state
    assert state
    yield from own.linear("in_proj", "shortconv.in_proj", 3 * state.channels, block.spec.hidden)
    yield from own.tensor("conv.weight", "shortconv.conv.weight", state.channels, 1, state.taps)
    yield from own.linear("out_proj", "shortconv.out_proj", block.spec.hidden, state.channels)


_MIXERS = {"latent_attention": _latent_attention, "gated_delta_net": _gated_delta_net, "short_conv": _short_conv}


def _mixture(block: _Names, mixture: MixtureSpec) -> Sources:
    names, hidden, count = block.spec.names, block.spec.hidden, mixture.routing.experts
    yield from block.linear(names.routers[0], "ffn_gate_inp", count, hidden, mixture.has_biases)
    yield from block.tensor(names.choice_bias, "exp_probs_b.bias", count)
    for expert in range(count):
        yield from _expert(block, mixture, expert)
    if shared := mixture.shared_intermediate:
        for part, *shape in (("gate", shared, hidden), ("up", shared, hidden), ("down", hidden, shared)):
            yield from block.linear(f"{names.shared_expert}.{part}_proj", f"ffn_{part}_shexp", shape[0], shape[1])
    if names.shared_expert_gate:
        yield from block.linear(names.shared_expert_gate, "ffn_gate_inp_shexp", 1, hidden)
    if mixture.is_beside_mlp:
        yield from block.tensor("router.scale", "ffn_gate_inp.scale", hidden)
        yield from block.tensor("router.per_expert_scale", "ffn_down_exps.scale", count)
        for order, number in (("pre", 2), ("post", 1), ("post", 2)):
            yield from block.norm(f"{order}_feedforward_layernorm_{number}", f"{order}_ffw_norm_{number}")


def _expert(block: _Names, mixture: MixtureSpec, expert: int) -> Sources:
    """Each kind of matrix is usually one tensor [experts, outputs, inputs]. The first two kinds may share one."""
    names, hidden, count, inner = block.spec.names, block.spec.hidden, mixture.routing.experts, mixture.intermediate
    takes_turns = any(one.interleaved for one in names.stacked_experts)  # a shared tensor's rows, as in the original

    def stored(name: str, ending: str) -> str | None:
        spellings = (f"{block.theirs}{name}{mark}.{ending}" for mark in ("", TRANSPOSED))
        return next((one for one in spellings if one in block.file), None)

    def source(part: str, ending: str, outputs: int, *inputs: int) -> Source:
        shape = (outputs, *inputs)
        if name := stored(f"ffn_{part}.{expert}", ending):
            return Source(name, shape, 0, shape)
        rows, start, step = outputs, 0, 1
        if name := None if part == "down" else stored("ffn_gate_up_exps", ending):
            rows, start, step = 2 * outputs, (part == "up") * (1 if takes_turns else outputs), 1 + takes_turns
        name = name or stored(f"ffn_{part}_exps", ending) or f"{block.theirs}ffn_{part}_exps.{ending}"
        whole = (count, *inputs, rows) if TRANSPOSED in name else (count, rows, *inputs)
        return Source(name, whole, expert * rows + start, shape, step=step, is_transposed=TRANSPOSED in name)

    parts = (("gate", inner, hidden), ("up", inner, hidden), ("down", hidden, inner))
    for module, (part, outputs, inputs) in zip(names.expert, parts, strict=True):
        yield f"{block.ours}{module.format(expert)}.weight", source(part, "weight", outputs, inputs)
        if mixture.has_biases:
            yield f"{block.ours}{module.format(expert)}.bias", source(part, "bias", outputs)
