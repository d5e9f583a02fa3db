import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode

from forerun.text import Detokenizer

from support import tiny
from support.work import lines_run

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


@given(st.lists(st.sampled_from([b"a", b"\xff", b"\xe6\x97", b"\xa5", b"\xf0\x9f\x99", b"\x82", b"\x80" * 20])))
def test_long_runs_of_broken_characters_give_pythons_own_text(pieces):
    ids = {bytes([byte]): BYTES.convert_tokens_to_ids(letter) for byte, letter in bytes_to_unicode().items()}
    data = b"".join(pieces)
    assert feed([ids[bytes([byte])] for byte in data])[1] == data.decode(errors="replace")


def test_text_goes_on_after_a_long_run_of_bad_fallback_bytes():
    for bad in range(14, 40):
        tokens = [4 + 0xFF] * bad + [4 + byte for byte in "日本語".encode()] + [1, 2]
        assert feed(tokens, tokenizer=sentencepiece_like(), prompt=[3])[1].endswith(" Hello world")


MARKED = tiny.tokenizer()
MARKED.add_tokens(["<|turn|>"], special_tokens=True)


@pytest.mark.parametrize(
    ("stop", "text"),
    [
        ("<|turn|>", "a\n"),
        ("\n<|turn|>user", "a"),
        ("<|turn|>us", "a\n"),
        ("<|", "a\n"),
        ("\nuser", "a"),  # the text as it is shown
        ("<|turn|>system", "a\nuser b"),
        ("turn", "a\nuser b"),
        ("<", "a\nuser b"),
    ],
)
def test_a_stop_may_spell_out_a_special_token(stop, text):
    assert feed(MARKED.encode("a\n<|turn|>user b"), [stop], MARKED)[1] == text


@pytest.mark.parametrize("token", ["<|turn|>", "ÿ", "a", None], ids=["special", "not UTF-8", "a letter", "unknown"])
def test_a_token_costs_the_same_however_long_the_reply_and_its_stops(token):
    token = 999 if token is None else MARKED.convert_tokens_to_ids(token)

    def cost(replied, stops):
        detokenizer, decoded = Detokenizer(MARKED, [70], stops, 0), []
        for _ in range(replied):
            detokenizer.push(token)
        decode = detokenizer._decode
        detokenizer._decode = lambda tokens: decoded.extend(tokens) or decode(tokens)
        lines = lines_run(lambda: [(detokenizer.push(token), detokenizer.certain_text) for _ in range(110)])
        return lines + len(decoded)

    long_stops = ["a" * 999 + chr(0x100 + number) for number in range(64)]
    assert cost(2000, long_stops) < 1.1 * cost(20, ["ab"])
