"""Real vocabularies, from llama.cpp's source, saved as their makers publish them. `make test-llama-cpp` fetches it."""

import functools
import json
import re
import shutil
import sys
from pathlib import Path

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from forerun.loader import SavedCheckpoint
from forerun.loader.gguf.container import read_gguf

from support.hub import downloaded

LLAMA_CPP = Path(__file__).parents[2] / "build/peers/llama.cpp"
_SEPARATOR = "\n__ggml_vocab_test__\n"
_CHATML = ["<|im_start|>", "<|im_end|>"]
_HARMONY = ["<|startoftext|>", "<|endoftext|>", "<|r0|>", "<|r1|>", "<|return|>", "<|constrain|>", "<|r4|>"]
_HARMONY += ["<|channel|>", "<|start|>", "<|end|>", "<|message|>", "<|r9|>", "<|r10|>", "<|r11|>", "<|call|>"]
_MISTRAL = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]", "[TOOL_RESULTS]"]
_MISTRAL += ["[/TOOL_RESULTS]", "[TOOL_CALLS]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[TOOL_CONTENT]", "[ARGS]"]
_THINK_AND_CALL = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]


def published_template(name):
    return (LLAMA_CPP / f"models/templates/{name}.jinja").read_text()


def expected_ids(name):
    """llama.cpp's tests of that vocabulary: the texts, and the ids of each."""
    start = LLAMA_CPP / f"models/ggml-vocab-{name}.gguf"
    texts = Path(f"{start}.inp").read_bytes().decode().removesuffix(_SEPARATOR).split(_SEPARATOR)
    return texts, [list(map(int, line.split())) for line in Path(f"{start}.out").read_text().splitlines()]


def hard_texts():
    """Runs that outgrow any token, a decomposed accent, digits, markup, and what a converter pads with."""
    runs = [f"a{blank * count}b" for blank in " \n\t" for count in (2, 19, 31, 40, 77)]
    others = ["cafe\u0301 1234567 HelloWorld's a/\nb", "<table><tr><unused3>", "[PAD0] [PAD32011]", "\ufeff# // <?"]
    return [*expected_ids("gpt-2")[0], *runs, *others]


@functools.cache
def metadata_of(name):
    return read_gguf([LLAMA_CPP / f"models/ggml-vocab-{name}.gguf"]).metadata


def splits_of(kind):
    """A pre-tokenizer's patterns in llama.cpp's source. Where it has adapted one, a comment has the original."""
    source = (LLAMA_CPP / "src/llama-vocab.cpp").read_text()
    block = re.search(rf"case LLAMA_VOCAB_PRE_TYPE_{kind}:.*?regex_exprs = .*?break;", source, re.DOTALL)[0]
    lines = re.findall(r'^\s*(// ?)?("(?!\.\.\.).*"),?$', block, re.MULTILINE)
    patterns = []
    for (is_comment, text), (was_comment, _) in zip(lines, [("", ""), *lines], strict=False):
        if is_comment or not was_comment:
            patterns.append(json.loads(text, strict=False))
    return patterns


def _save(folder, backend, special, plain=(), start=None, ends=None, strips=False, **settings):
    """Returns the count of tokens. `start` is added by tokenizer.json alone, unless the settings say so too."""
    for texts, is_special in ((special, True), (plain, False)):
        tokens = [AddedToken(text, special=is_special, normalized=False) for text in texts]
        if strips:
            rest = [text not in ("<unk>", "<s>", "<|endoftext|>") for text in texts]
            tokens = [
                AddedToken(text, special=is_special, normalized=False, rstrip=one)
                for text, one in zip(texts, rest, strict=True)
            ]
        backend.add_tokens(tokens)
    if start:
        known = [(start, backend.token_to_id(start))]
        backend.post_processor = processors.TemplateProcessing(single=[start, "$A"], special_tokens=known)
    backend.save(str(folder / "tokenizer.json"))
    listed = {token.pop("id"): token for token in json.loads(backend.to_str())["added_tokens"]}
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "added_tokens_decoder": listed} | settings
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    ids = [backend.token_to_id(text) for text in ends or [settings["eos_token"]]]
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": ids if ends else ids[0]}))
    return backend.get_vocab_size()


def _listed_merges(name):
    return [tuple(merge.split(" ")) for merge in metadata_of(name)["tokenizer.ggml.merges"]]


def _byte_level(name, count, kind, before=(), size=0, whole=False):
    """The first tokens of that vocabulary, with that kind of pre-tokenizer. Unused ones bring it to `size`."""
    tokens = [*before, *metadata_of(name)["tokenizer.ggml.tokens"][:count]]
    tokens += [f"unused~{id_}" for id_ in range(len(tokens), size)]
    ids = {text: id_ for id_, text in enumerate(tokens)}
    merges = [pair for pair in _listed_merges(name) if all(one in ids for one in (*pair, "".join(pair)))]
    backend = Tokenizer(models.BPE(ids, merges, ignore_merges=whole))
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splits_of(kind)]
    backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, pre_tokenizers.ByteLevel(False, use_regex=False)])
    backend.decoder = decoders.ByteLevel()
    return backend


def _sentencepiece(tokens, merges, *last_steps):
    ids = {text: id_ for id_, text in enumerate(tokens)}
    backend = Tokenizer(models.BPE(ids, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), *last_steps]
    backend.decoder = decoders.Sequence(steps)
    return backend


def _save_model(folder, tokens, scores, types):
    sys.path.append(str(LLAMA_CPP.parent / "converter"))
    from sentencepiece import sentencepiece_model_pb2

    model = sentencepiece_model_pb2.ModelProto()
    model.trainer_spec.model_type, model.trainer_spec.byte_fallback = model.trainer_spec.BPE, True
    for text, score, kind in zip(tokens, scores, types, strict=True):
        model.pieces.add(piece=text, score=score, type=kind)
    (folder / "tokenizer.model").write_bytes(model.SerializeToString())


def _llama2_backend(folder):
    from transformers.tokenization_utils_base import generate_merges

    keys = metadata_of("llama-spm")
    tokens, scores = keys["tokenizer.ggml.tokens"], keys["tokenizer.ggml.scores"].tolist()
    _save_model(folder, tokens, scores, keys["tokenizer.ggml.token_type"].tolist())
    merges = generate_merges({text: id_ for id_, text in enumerate(tokens)}, dict(zip(tokens, scores, strict=True)))
    return _sentencepiece(tokens, merges, decoders.Strip(" ", left=1))


def llama2(folder, **settings):
    backend = _llama2_backend(folder)
    backend.pre_tokenizer = pre_tokenizers.Metaspace("▁", "first", split=False)
    named = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "tokenizer_class": "LlamaTokenizer"}
    settings = settings or {"add_bos_token": True}
    return _save(folder, backend, ["<unk>", "<s>", "</s>"], start="<s>", legacy=False, **named, **settings)


def llama2_saved_again(folder):
    """transformers 5 leaves out tokenizer.model and add_bos_token."""
    count = llama2(folder, add_prefix_space=None)
    (folder / "tokenizer.model").unlink()
    return count


def phi3(folder):
    backend, added = _llama2_backend(folder), metadata_of("phi-3")["tokenizer.ggml.tokens"][32000:32011]
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    (folder / "added_tokens.json").write_text(json.dumps({text: id_ for id_, text in enumerate(added, 32000)}))
    named = {"bos_token": "<s>", "eos_token": "<|endoftext|>", "unk_token": "<unk>", "add_bos_token": False}
    ends = ["<|endoftext|>", "<|end|>"]
    return _save(folder, backend, ["<unk>", "<s>", *added], ["</s>"], ends=ends, strips=True, **named) + 53


def _gemma(folder, tokens, special, plain, ends, **settings):
    backend = _sentencepiece(tokens, _listed_merges("gemma-4"))
    backend.normalizer = normalizers.Replace(" ", "▁")
    backend.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    named = {f"{name}_token": f"<{name}>" for name in ("bos", "eos", "unk", "pad")}
    return _save(folder, backend, special, plain, "<bos>", ends, tokenizer_class="GemmaTokenizer", **named, **settings)


def gemma4(folder):
    tokens, types = (metadata_of("gemma-4")[f"tokenizer.ggml.{key}"] for key in ("tokens", "token_type"))
    special = [text for text, kind in zip(tokens, types, strict=True) if kind in (3, 4)]
    return _gemma(folder, tokens, special, [], ["<eos>", "<turn|>", "<|tool_response>"], mask_token="<mask>")


def gemma3(folder, turns=(105, 106)):
    """Gemma 4's pieces are Gemma 3's. Those that no merge made are user-defined, and tokenizer.json adds them."""
    tokens = list(metadata_of("gemma-4")["tokenizer.ggml.tokens"])
    tokens[100:102], tokens[50], tokens[106] = ["<unused94000>", "<unused95000>"], "<unused44000>", "<unused106000>"
    if turns[1] == 107:  # Gemma 2's place for it
        tokens[105] = tokens[107]
    tokens[turns[0]], tokens[turns[1]] = "<start_of_turn>", "<end_of_turn>"
    types = [3, 3, 3, 2] + [4] * 234 + [6] * 256 + [1] * (255968 - 494) + [4] * (len(tokens) - 255968)
    _save_model(folder, tokens, [-float(id_ - 494) if kind == 1 else 0.0 for id_, kind in enumerate(types)], types)
    special = [*tokens[:5], "<start_of_turn>", "<end_of_turn>"]
    plain = [text for text, kind in zip(tokens, types, strict=True) if kind == 4 and text not in special]
    return _gemma(folder, tokens, special, plain, ["<eos>", "<end_of_turn>"], add_bos_token=True)


def gemma2(folder):
    return gemma3(folder, turns=(106, 107))


def llama3(folder):
    special = metadata_of("llama-bpe")["tokenizer.ggml.tokens"][128000:]
    special[8], special[10] = "<|eom_id|>", "<|python_tag|>"
    named, ends = {"bos_token": special[0], "eos_token": special[9]}, [special[1], special[8], special[9]]
    return _save(folder, _byte_level("llama-bpe", 128000, "LLAMA3", whole=True), special, (), special[0], ends, **named)


def qwen(folder, kind="QWEN2", name="Qwen2Tokenizer"):
    backend = _byte_level("qwen2", 151643, kind)
    backend.normalizer = normalizers.NFC()
    named = {"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>", "unk_token": None, "tokenizer_class": name}
    _save(folder, backend, ["<|endoftext|>", *_CHATML], _THINK_AND_CALL, ends=["<|im_end|>", "<|endoftext|>"], **named)
    return 151936


def qwen3_5(folder):
    return qwen(folder, "QWEN35", "Qwen3_5Tokenizer")


def from_hub(repository, size):
    def save(folder):
        source = SavedCheckpoint(downloaded(repository, with_weights=False)).files.folder
        for name in ("tokenizer.json", "tokenizer_config.json", "generation_config.json"):
            if (source / name).exists():
                shutil.copyfile(source / name, folder / name)
        return size

    return save


smollm2 = from_hub("HuggingFaceTB/SmolLM2-135M-Instruct", 49152)


# llama.cpp has none of the vocabularies below. Each is Llama 3's merges, with the family's rule and special tokens.
def harmony(folder):
    named = {"bos_token": "<|startoftext|>", "eos_token": "<|return|>", "pad_token": "<|endoftext|>"}
    ends = ["<|return|>", "<|endoftext|>", "<|call|>"]
    return _save(folder, _byte_level("llama-bpe", 60000, "GPT4O", size=199998), _HARMONY, ends=ends, **named)


def tekken(folder, more=("[CALL_ID]", "[THINK]", "[/THINK]")):
    backend = _byte_level("llama-bpe", 60000, "TEKKEN", before=[*_MISTRAL, *more], whole=True)
    return _save(folder, backend, [*_MISTRAL, *more], start="<s>", bos_token="<s>", eos_token="</s>", unk_token="<unk>")


def tekken_of_small(folder):
    return tekken(folder, more=["[CALL_ID]"])


def lfm2(folder):
    special = ["<|pad|>", "<|startoftext|>", *_CHATML, "<|tool_call_start|>", "<|tool_call_end|>"]
    named = {"bos_token": special[1], "eos_token": "<|im_end|>", "pad_token": special[0]}
    backend = _byte_level("llama-bpe", 60000, "LLAMA3", before=special, whole=True)
    return _save(folder, backend, special, _THINK_AND_CALL[:2], special[1], **named)


def glm(folder):
    special = ["<|endoftext|>", "[gMASK]", "<sop>", "<|system|>", "<|user|>", "<|assistant|>", "<|observation|>"]
    backend, ends = _byte_level("llama-bpe", 60000, "CHATGLM4", whole=True), special[::2][:1] + special[4::2]
    return _save(folder, backend, special, _THINK_AND_CALL, ends=ends, eos_token=special[0], pad_token=special[0])


def deepseek(folder):
    start, end, *turns = (
        f"<\uff5c{name}\uff5c>" for name in ("begin▁of▁sentence", "end▁of▁sentence", "User", "Assistant")
    )
    backend = _byte_level("llama-bpe", 60000, "DEEPSEEK3_LLM", before=[start, end])
    named = {"bos_token": start, "eos_token": end, "add_bos_token": True}
    return _save(folder, backend, [start, end], [*turns, *_THINK_AND_CALL[:2]], start, **named)
