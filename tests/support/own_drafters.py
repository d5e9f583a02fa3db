"""A tiny Qwen3.5 with its MTP module and a tiny Gemma 4 with its assistant, built by transformers."""

import copy
import json
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, modeling_layers

from support import heads, tiny

_MTP_NAMES = {
    "layers.0.enorm": "mtp.pre_fc_norm_embedding",
    "layers.0.hnorm": "mtp.pre_fc_norm_hidden",
    "layers.0.eh_proj": "mtp.fc",
    "layers.0.post_norm": "mtp.norm",
    "layers.0.mtp_block": "mtp.layers.0",
}


def _shaken(module, names=""):
    """Norms and scalars start as constants, which would hide a mix-up."""
    for name, tensor in module.state_dict().items():
        if name.startswith(names) and tensor.dim() == 1 and tensor.is_floating_point():
            tensor += 0.2 * torch.randn_like(tensor)
    return module.eval()


def mtp_module(model):
    model.config.num_mtp_layers, model.config.mtp_layer_types = 1, ["full_attention"]
    module = modeling_layers.MtpModel(model, 1)
    [layer] = module.layers
    for name in ("enorm", "hnorm", "post_norm"):  # it copies the last layer's first norm, which may be a gated one
        setattr(layer, name, type(model.model.norm)(model.config.hidden_size, model.config.rms_norm_eps))
    for name, tensor in layer.state_dict().items():
        if ".experts." in name or "mlp.gate." in name:  # it leaves these uninitialised
            tensor.normal_(std=model.config.initializer_range)
    return _shaken(module, "layers.")


def mtp_step(module, states, tokens):
    """Each state is of the position before its token."""
    return module.forward_layer(0, states, torch.arange(1, tokens.shape[1] + 1)[None], None, input_ids=tokens)


def save_qwen(folder, model, module):
    """As it is published: the text model of a multimodal checkpoint, with the module beside it."""
    tiny.save(folder, model, torch.float32)
    config, _ = heads.load(folder)
    text = {name: value for name, value in config.items() if "mtp" not in name} | {"mtp_num_hidden_layers": 1}
    tensors = {name.replace("model.", "model.language_model.", 1): one for name, one in model.state_dict().items()}
    for name, tensor in module.state_dict().items():
        for theirs, published in _MTP_NAMES.items():
            if name.startswith(theirs):
                tensors[name.replace(theirs, published)] = tensor
    family = config["model_type"].removesuffix("_text")
    architecture = config["architectures"][0].replace("CausalLM", "ConditionalGeneration")
    whole = {"model_type": family, "architectures": [architecture], "text_config": text}
    return heads.save(folder, whole, tensors | {"model.visual.pos_embed.weight": torch.zeros(2, 2)})


def assistant_for(model, **options):
    own = copy.deepcopy(json.loads(model.config.to_json_string()))
    full = model.config.per_layer_config[model.config.layer_types.index("full_attention")]
    text = {name: value for name, value in own.items() if name not in ("per_layer_config", "final_logit_softcapping")}
    text |= {"global_head_dim": full.head_dim, "num_global_key_value_heads": full.num_key_value_heads}
    text |= {"hidden_size": 46, "num_hidden_layers": 3, "num_kv_shared_layers": 3, "enable_moe_block": False}
    text |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0, "use_double_wide_mlp": False}
    text["layer_types"] = ["sliding_attention", "sliding_attention", "full_attention"]
    config = AutoConfig.for_model(
        "gemma4_assistant", text_config=text, backbone_hidden_size=own["hidden_size"], **options
    )
    assistant = _shaken(AutoModelForCausalLM.from_config(config, attn_implementation="eager"))
    if assistant.masked_embedding is not None:
        assistant.masked_embedding.token_ordering.copy_(torch.randperm(own["vocab_size"]))
    return assistant


def assistant_steps(model, assistant, texts, branches):
    """The logits after the texts' last tokens, which the target has not seen, and after each token of the branches."""
    with torch.no_grad():
        seen = model.model(texts[:, :-1], return_shared_kv_states=True, use_cache=False)
    state, position = seen.last_hidden_state[:, -1:], torch.tensor([[texts.shape[1] - 1]])
    for tokens in torch.cat([texts[:, -1:], branches], 1).T:
        inputs = torch.cat([model.model.embed_tokens(tokens[:, None]).detach(), state], -1)
        step = assistant(inputs_embeds=inputs, position_ids=position, shared_kv_states=seen.shared_kv_states)
        state = step.last_hidden_state
        yield step.logits[:, 0]


def save_assistant(folder, assistant):
    assistant.save_pretrained(folder)
    return str(Path(folder))
