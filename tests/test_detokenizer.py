import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from forerun.text import Detokenizer

from support import tiny

BYTES = tiny.tokenizer()


def sentencepiece_like():
    """As in Llama 2: spaces are marks, the text's first is dropped, and rare characters fall back to bytes."""
    pieces = ["<s>", "▁Hello", "▁world", "!", *(f"<0x{byte:02X}>" for byte in range(256))]
    core = Tokenizer(models.BPE({piece: id_ for id_, piece in enumerate(pieces)}, [], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    core.decoder = decoders.Sequence(steps)
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>")


def feed(tokens, stops=(), tokenizer=BYTES, prompt=(70,)):
    """What is certain after each token, and the final text."""
    detokenizer, certain = Detokenizer(tokenizer, prompt, stops, 0), []
    for token in tokens:
        if detokenizer.push(token):
            break
        certain.append(detokenizer.certain_text)
    assert all(
        later.startswith(earlier) for earlier, later in zip(certain, [*certain[1:], detokenizer.text], strict=False)
    )
    return certain, detokenizer.text


def test_incomplete_characters_wait_and_are_flushed_at_the_end():
    assert feed(BYTES.encode("a🙂日")[:-1]) == (["a"] * 4 + ["a🙂"] * 3, "a🙂\ufffd")


def test_text_that_might_begin_a_stop_is_held_and_then_released():
    assert feed(BYTES.encode("xENxEND!"), ["END"]) == (["x", "x", "x", "xENx", "xENx", "xENx"], "xENx")
    assert feed(BYTES.encode("xEN"), ["END"])[1] == "xEN"


def test_a_stop_inside_one_token():
    assert feed([*BYTES.encode("a"), BYTES.convert_tokens_to_ids("STOPPED"), 70], ["PED", "TOP"]) == (["a"], "aS")


def test_a_stop_does_not_reach_into_the_prompt():
    assert feed(BYTES.encode("Dx"), ["END"], prompt=BYTES.encode("EN"))[1] == "Dx"


@pytest.mark.parametrize(
    ("prompt", "start"), [([0, 1], " world"), ([0], "world"), ([4 + byte for byte in "🙂🙂".encode()], " world")]
)
def test_leading_spaces_and_fallback_bytes(prompt, start):
    tokens = [2, 0, 1, *(4 + byte for byte in "\n🙂日".encode()), 2, 3]
    certain, text = feed(tokens, tokenizer=sentencepiece_like(), prompt=prompt)
    assert text == f"{start} Hello\n🙂日 world!"
    assert not any("\ufffd" in part for part in certain)


@given(st.lists(st.integers(0, tiny.VOCABULARY - 1), max_size=30))
def test_any_tokens_give_the_tokenizers_own_text(tokens):
    assert feed(tokens)[1] == BYTES.decode(tokens, skip_special_tokens=True)


@given(st.text("ab日", max_size=20), st.lists(st.text("ab日", min_size=1, max_size=4), min_size=1, max_size=3))
def test_the_text_ends_before_the_first_stop_to_be_completed(text, stops):
    matches = [(text.find(stop) + len(stop), text.find(stop)) for stop in stops if stop in text]
    assert feed(BYTES.encode(text), stops)[1] == (text[: min(matches)[1]] if matches else text)
