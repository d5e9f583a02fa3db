"""transformers is the oracle for token ids, decoded text and rendered templates."""

import json
import random

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer

from forerun import LLM
from forerun.loader import SavedCheckpoint
from forerun.loader.families import FAMILIES
from forerun.loader.tokenizer.native import NativeTokenizer
from forerun.text.templates import read_template

from support import tiny
from support.hub import downloaded
from support.oracles import CONVERSATIONS, IS_OLDEST, outcome, rendered_alike

PIECES = [
    "Hello",
    " world",
    "it's",
    "  ",
    "\n\n",
    "\r\n",
    "\t",
    "12345",
    " 3.14",
    "é",
    "e\u0301",
    "世界",
    "🙂",
    " ,",
    "▁",
    "\0",
]
SPECIALS = ["<unk>", "<s>", "</s>", "<|endoftext|>"]
REAL = [
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "HuggingFaceTB/SmolLM3-3B",
    "ibm-granite/granite-3.1-1b-a400m-instruct",
    "openai-community/gpt2",
]


def assert_agrees(model):
    ours, theirs, chance = (
        SavedCheckpoint(model).tokenizer,
        AutoTokenizer.from_pretrained(model, local_files_only=True),
        random.Random(0),
    )
    assert isinstance(ours, NativeTokenizer)
    assert ours.get_vocab() == theirs.get_vocab()
    assert repr(sorted(ours.added_tokens_decoder.items())) == repr(sorted(theirs.added_tokens_decoder.items()))
    for name in ("bos_token", "eos_token", "bos_token_id", "eos_token_id", "chat_template"):
        assert getattr(ours, name) == getattr(theirs, name), name
    pieces = PIECES + list(theirs.get_added_vocab())[:6]
    for count in range(200):
        text, flag = "".join(chance.choices(pieces, k=count % 9)), count % 2 == 0
        ids = ours.encode(text, add_special_tokens=flag)
        assert ids == theirs.encode(text, add_special_tokens=flag)
        ids += chance.choices(range(len(theirs)), k=2)
        assert ours.decode(ids, skip_special_tokens=flag) == theirs.decode(
            ids, skip_special_tokens=flag, clean_up_tokenization_spaces=False
        )
    for messages, arguments in CONVERSATIONS:
        expected = outcome(lambda: theirs.apply_chat_template(messages, tokenize=False, **arguments))  # noqa: B023
        assert outcome(lambda: ours.apply_chat_template(messages, **arguments)) == expected  # noqa: B023
        assert bool(expected) == bool(theirs.chat_template)


@pytest.mark.real
@pytest.mark.parametrize("name", REAL)
def test_real_tokenizers(name):
    assert_agrees(downloaded(name, with_weights=False))


def trained(is_byte_level):
    """As such files are published, with steps that some of transformers' classes replace."""
    if is_byte_level:
        core, alphabet = Tokenizer(models.BPE()), pre_tokenizers.ByteLevel.alphabet()
        core.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(False)])
        core.decoder = decoders.ByteLevel()
    else:
        core, alphabet = Tokenizer(models.BPE(unk_token="<unk>", byte_fallback=True, fuse_unk=True)), []
        core.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        core.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
        core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    core.train_from_iterator(
        PIECES[:11] * 3, trainers.BpeTrainer(special_tokens=SPECIALS, initial_alphabet=alphabet, show_progress=False)
    )
    saved = json.loads(core.to_str())
    for byte in () if is_byte_level else range(256):
        saved["model"]["vocab"][f"<0x{byte:02X}>"] = len(saved["model"]["vocab"])
    return saved


def write(folder, **files):
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))


CLASSES = {
    **dict.fromkeys(("llama", "mistral", "ministral", "mixtral", "phi3"), "LlamaTokenizer"),
    **dict.fromkeys(("qwen2", "qwen3", "qwen3_moe"), "Qwen2Tokenizer"),
    **dict.fromkeys(("gemma2", "gemma3_text"), "GemmaTokenizerFast"),
    **dict.fromkeys(("gemma4_text", "gemma4_unified_text"), "GemmaTokenizer"),
    **dict.fromkeys(("qwen3_5_text", "qwen3_5_moe_text", "qwen3_5", "qwen3_vl", "qwen3_vl_moe"), "Qwen2Tokenizer"),
    **dict.fromkeys(("smollm3", "gpt_oss", "lfm2", "lfm2_moe", "lfm3", "glm4_moe_lite"), "PreTrainedTokenizerFast"),
    **dict.fromkeys(("granite", "granitemoe"), "GPT2Tokenizer"),
    **dict.fromkeys(("ministral3", "mistral3", "deepseek_v3"), "LlamaTokenizerFast"),
    "gpt2": "GPT2Tokenizer",
}
CHOSEN_OTHERWISE_BY_OLDEST = {("deepseek_v3", "LlamaTokenizerFast"), ("qwen3_5_moe_text", None)}


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"tokenizer_class": None},
        {"legacy": True, "add_bos_token": True, "eos_token": {"__type": "AddedToken", "content": "</s>"}},
        {"add_prefix_space": False, "add_eos_token": True, "additional_special_tokens": ["<s>"]},
        {"model_specific_special_tokens": {"image_token": "<s>"}, "extra_special_tokens": {"audio_token": "</s>"}},
        {
            "added_tokens_decoder": {
                n: {"content": text, "special": True, "rstrip": n == 2} for n, text in enumerate(SPECIALS)
            }
        },
    ],
    ids=lambda settings: next(iter(settings), "usual"),
)
@pytest.mark.parametrize("family", sorted({*FAMILIES, *CLASSES} - {"qwen3_vl_text", "qwen3_vl_moe_text"}))
def test_each_familys_tokenizer(tmp_path, family, settings):
    settings = {"tokenizer_class": CLASSES[family], "chat_template": tiny.TEMPLATE} | settings
    if IS_OLDEST and (family, settings["tokenizer_class"]) in CHOSEN_OTHERWISE_BY_OLDEST:
        pytest.skip("this transformers chooses another class than later ones do")
    files = {"config": {"model_type": family}, "tokenizer": trained(not CLASSES[family].startswith(("Llama", "Gemma")))}
    write(tmp_path, **files, tokenizer_config={key: value for key, value in settings.items() if value is not None})
    assert_agrees(str(tmp_path))


def test_deepseeks_tokenizer_is_byte_level_although_it_names_llamas_class(tmp_path):
    settings = {"tokenizer_class": "LlamaTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    write(tmp_path, config={"model_type": "deepseek_v3"}, tokenizer=trained(True), tokenizer_config=settings)
    assert_agrees(str(tmp_path))


@pytest.mark.parametrize("name", ["PreTrainedTokenizerFast", "GPT2Tokenizer"])
def test_an_end_token_is_special_whatever_its_flag(tmp_path, name):
    tokenizer = trained(True)
    tokenizer["added_tokens"][2]["special"] = False
    settings = {"tokenizer_class": name, "eos_token": "</s>"}
    write(tmp_path, config={"model_type": "llama"}, tokenizer=tokenizer, tokenizer_config=settings)
    assert_agrees(str(tmp_path))
    assert SavedCheckpoint(tmp_path).tokenizer.added_tokens_decoder[2].special


@pytest.mark.parametrize(
    "files",
    [
        {"tokenizer_config": {"tokenizer_class": "CodeGenTokenizer"}},
        {"tokenizer_config": {"added_tokens_decoder": {}}},
        {"tokenizer_config": {"pad_token": "<new>"}},
        {"tokenizer_config": {"model_specific_special_tokens": {"image_token": "<new>"}}},
        {
            "tokenizer_config": {"additional_special_tokens": ["<new>"]},
            "special_tokens_map": {"additional_special_tokens": []},
        },
        {"special_tokens_map": {"pad_token": {"content": "<new>", "lstrip": True}}},
        {"added_tokens": {"<new>": 300}},
    ],
)
def test_an_unusual_tokenizer_is_left_to_transformers(tmp_path, files):
    write(tmp_path, config={"model_type": "gpt2"}, tokenizer=trained(True), **files)
    assert type(SavedCheckpoint(tmp_path).tokenizer) is type(AutoTokenizer.from_pretrained(tmp_path))


def test_what_only_transformers_can_do_is_refused(target):
    tokenizer = SavedCheckpoint(target).tokenizer
    with pytest.raises(ValueError, match="take return_tensors"):
        tokenizer.apply_chat_template([{"role": "user", "content": "a"}], return_tensors="np")
    with pytest.raises(TypeError, match="use encode"):
        tokenizer("a")


@pytest.mark.parametrize(
    "source",
    [
        read_template("chatml-tools"),
        "{% for m in messages %}\n  {% generation %}{{ m.content | trim }}{% endgeneration %}\n"
        "{% if loop.index > 2 %}{% break %}{% endif %}{% endfor %}",
        "{% set ns = namespace(n=0) %}{% set ns.n = 1 %}{{ messages | tojson(indent=ns.n) }}"
        "{{ strftime_now('%Y') }}{{ eos_token }}",
    ],
    ids=["shipped", "blocks", "filters"],
)
def test_templates_render_alike(source):
    if IS_OLDEST and "messages | tojson" in source:
        pytest.skip("this transformers gives a message's reasoning only one of its names")
    assert rendered_alike(source) >= len(CONVERSATIONS) - 1


@pytest.mark.parametrize(
    "source", ["{{ messages.append(1) }}", "{{ messages.__class__.__mro__ }}", "{{ raise_exception('no') }}"]
)
def test_a_template_stays_in_its_sandbox(source):
    assert rendered_alike(source) == 0


def test_llm_gives_transformers_tokenizer_and_changes_to_it_count(target):
    llm = LLM(target, "none")
    assert llm.tokenizer(["a"], return_tensors="pt").input_ids.tolist() == [[64]]
    llm.tokenizer.chat_template = "{{ messages[0].content }}b"
    assert next(llm.stream([{"role": "user", "content": "a"}])).token_ids == next(llm.stream("ab")).token_ids
