"""The templates for Ollama's files that have none. check_chat_templates.py compares them with the published ones."""

import pytest

from forerun import LLM, SamplingParams
from forerun.loader import open_checkpoint
from forerun.loader.tokenizer.chat_template import render
from forerun.replies.dialect import call_form_of, reasoning_form_of
from forerun.replies.forms import CALL_FORMS, REASONING_FORMS

from support import chats, gguf_files, stores

TURN = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
# What a question renders as, and the forms of call and of reasoning.
EXPECTED = {
    "gemma2": ("<s><start_of_turn>user\nHi<end_of_turn>\n<start_of_turn>model\n", None, None),
    "gemma3": ("<s><start_of_turn>user\nHi<end_of_turn>\n<start_of_turn>model\n", None, None),
    "gemma4 small": ("<s><|turn>user\nHi<turn|>\n<|turn>model\n", "gemma4", "gemma4"),
    "gemma4 large": (
        "<s><|turn>user\nHi<turn|>\n<|turn>model\n<|channel>thought\n<channel|>",
        "gemma4",
        "gemma4",
    ),
    "qwen3-vl": (TURN, "hermes", "think"),
    "qwen3-vl thinking": (f"{TURN}<think>\n", "hermes", "think"),
    "qwen3.5": (f"{TURN}<think>\n", "qwen3_xml", "think"),
    "qwen3.5 small": (f"{TURN}<think>\n\n</think>\n\n", "qwen3_xml", "think"),
    "qwen3.8": (f"in the final answer.<|im_end|>\n{TURN}<think>\n", "qwen3_xml", "think"),
    "lfm2": (f"<s>{TURN}", "lfm2", "think"),
    "gpt-oss": ("<|end|><|start|>user<|message|>Hi<|end|><|start|>assistant", "harmony", "harmony"),
    "ministral3": ("<s>[INST]Hi[/INST]", "mistral", "mistral"),
    "mistral small 3.1": ("<s>[INST]Hi[/INST]", "mistral_v3", None),
    "mistral small 3.2": ("<s>[INST]Hi[/INST]", "mistral_v11", None),
    "glm": ("[gMASK]<sop><|user|>Hi<|assistant|><think>", "glm47", "think"),
    "deepseek": ("<s><\uff5cUser\uff5c>Hi<\uff5cAssistant\uff5c><think></think>", "deepseek_v31", "think"),
    "llama3": ("<|end_header_id|>\n\nHi<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\n", "llama3", None),
    "llama3.1": ("<|end_header_id|>\n\nHi<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\n", "llama3", None),
    "qwen2": (TURN, "hermes", "think"),
    "chatml": (TURN, None, None),
    "a fine-tune in chatml": (TURN, None, None),
    "llama2": ("<s>[INST] Hi [/INST]", None, None),
    "mistral": ("<s> [INST] Hi [/INST]", None, None),
    "phi3": ("<|user|>\nHi<|end|>\n<|assistant|>\n", None, None),
    "phi4": ("<|im_start|>user<|im_sep|>Hi<|im_end|><|im_start|>assistant<|im_sep|>", None, None),
    "phi4-mini": ("<|user|>Hi<|end|><|assistant|>", None, None),
}


@pytest.mark.parametrize("name", chats.OWN_TEMPLATES)
def test_a_template_writes_its_familys_turns_and_forms(name):
    template, (ending, call, reasoning) = chats.own_template_of(name), EXPECTED[name]
    question = [{"role": "user", "content": "Hi"}]
    assert render(template, question, add_generation_prompt=True, bos_token="<s>").endswith(ending)
    assert call_form_of(model := chats.model_with(template)) == CALL_FORMS.get(call)
    assert reasoning_form_of(model) == REASONING_FORMS.get(reasoning)


def test_gemma_4_shows_a_parameter_of_any_name_and_opens_a_turn_after_words_and_a_call():
    schema = {"type": "object", "properties": {"type": {"type": "string"}}}
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
    chat = [chats.PLAIN["a question"][0], {"role": "assistant", "content": "So."}, {"role": "tool", "content": "1"}]
    chat[1]["tool_calls"] = [{"function": {"name": "f", "arguments": {"type": None}}}]
    text = render(chats.own_template_of("gemma4 small"), chat, tools=tools, add_generation_prompt=True)
    assert 'properties:{type:{type:<|"|>STRING<|"|>}}' in text
    assert text.endswith(
        '<|tool_call>call:f{type:null}<tool_call|><|tool_response>response:f{value:<|"|>1<|"|>}<tool_response|>'
        "So.<turn|>\n<|turn>model\n"
    )


def test_only_ollamas_file_of_a_model_that_ends_turns_gets_one(target, tmp_path):
    tokens = gguf_files.llama(target)[0]["tokenizer.ggml.tokens"]
    bare = {"tokenizer.chat_template": None, "tokenizer.ggml.tokens": [*tokens[:257], "<|im_end|>", *tokens[258:]]}
    ollamas, ends = {"tokenizer.ggml.add_padding_token": False}, {"tokenizer.ggml.eos_token_id": 257}
    files = [
        gguf_files.save(tmp_path / f"{at}.gguf", target, keys=bare | keys)
        for at, keys in enumerate([ends, ollamas, ollamas | ends])
    ]
    assert [open_checkpoint(file).has_chat_template for file in files] == [False, False, True]
    [reply] = (llm := LLM(files[2])).chat([{"role": "user", "content": "Hi"}], SamplingParams(max_tokens=2))
    assert llm.tokenizer.decode(reply.prompt_token_ids) == TURN


def test_a_file_without_one_gets_that_of_its_go_template(target, tmp_path):
    file = gguf_files.save(tmp_path / "model.gguf", target, keys={"tokenizer.chat_template": None})
    manifest = stores.manifest(store := tmp_path / "ollama", file)
    layer = {"mediaType": "application/vnd.ollama.image.template", "digest": stores.blob(store, b"[INST] <<SYS>>")}
    stores.add(store, f"{stores.OLD}/tiny/base", manifest)
    stores.add(store, f"{stores.OLD}/tiny/chat", manifest | {"layers": [*manifest["layers"], layer]})
    assert not open_checkpoint("ollama:tiny:base").has_chat_template
    text = open_checkpoint("ollama:tiny:chat").tokenizer.apply_chat_template(chats.PLAIN["two turns"], bos_token="^")
    assert text == (
        "^[INST] <<SYS>>\nBe brief. \n<</SYS>>\n\nHi, 世界 [/INST] Hello. <end>^[INST] And tomorrow? [/INST]"
    )
