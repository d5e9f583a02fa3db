"""From the names that transformers and Ollama give a tower's tensors to llama.cpp's."""

import re
from collections.abc import Iterable, Sequence

# Each pattern is replaced in turn.
_ROOTS = {
    r"^model\.": "",
    r"^(vision_tower\.vision_model|vision_tower|vision_model|visual)\.(embeddings\.|patch_embedder\.)?": "v.",
    r"^(connector|multi_modal_projector|embed_vision|vision_embedder)\.(multimodal_embedder\.)?": "mm.",
}
_PARTS = {
    r"^v\.(encoder\.layers|blocks)\.": "v.blk.",
    r"\.linear\.weight$": ".weight",
    r"^(v\.(patch_embedding|patch_embed\.proj|patch_embed|input_proj)|mm\.patch_dense)\.": "v.patch_embd.",
    r"^v\.(position_embedding|pos_embed)\.": "v.position_embd.",
    r"^(v\.position_embedding_table|mm\.pos_embedding)$": "v.position_embd.weight",
    r"^mm\.patch_ln(\d)\.": r"v.patch_norm.\1.",
    r"^mm\.pos_norm\.": "v.patch_norm.3.",
    r"^v\.(post_layernorm|merger\.norm)\.": "v.post_ln.",
    r"^v\.merger\.linear_fc1\.": "mm.0.",
    r"^v\.merger\.linear_fc2\.": "mm.2.",
    r"^mm\.modality_projection\.proj\.": "mm.model.fc.",
    r"^mm\.(mm_input_projection[._]|embedding_projection\.)": "mm.input_projection.",
    r"^mm\.mm_soft_emb_norm\.": "mm.soft_emb_norm.",
    r"\.(layer_norm|norm)([12])\.": r".ln\2.",
    r"\.input_layernorm\.": ".ln1.",
    r"\.pre_feedforward_layernorm\.": ".ln2.",
    r"\.post_attention_layernorm\.": ".attn_post_norm.",
    r"\.post_feedforward_layernorm\.": ".ffn_post_norm.",
    r"\.self_attn\.([qkv])_proj\.": r".attn_\1.",
    r"\.self_attn\.([qk])_norm\.": r".attn_\1_norm.",
    r"\.attn\.qkv\.": ".attn_qkv.",
    r"\.(self_attn\.(o|out)_proj|attn\.proj|attn_output)\.": ".attn_out.",
    r"\.mlp\.(linear_)?fc1\.": ".ffn_up.",
    r"\.mlp\.(linear_)?fc2\.": ".ffn_down.",
    r"\.mlp\.(gate|up|down)_proj\.": r".ffn_\1.",
}
_DEEPSTACK = re.compile(r"v\.deepstack_merger(?:_list)?\.(\d{1,4})\.(?:linear_)?(.*)")


def tower_tensors(stored: Iterable[str], deepstack: Sequence[int] = ()) -> dict[str, str]:
    """The stored name for each of llama.cpp's, which numbers a deepstack merger by its layer, and not from 0."""
    names = {}
    for original in stored:
        name = _replaced(original, _ROOTS)
        if not name.startswith(("v.", "mm.")) or name.startswith("mm.a."):
            continue
        if (found := _DEEPSTACK.fullmatch(name)) and int(found[1]) < len(deepstack):
            name = f"v.deepstack.{deepstack[int(found[1])]}.{found[2]}"
        names[_replaced(name, _PARTS)] = original
    return names


def _replaced(name: str, patterns: dict[str, str]) -> str:
    for old, new in patterns.items():
        name = re.sub(old, new, name)
    return name
