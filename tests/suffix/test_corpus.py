import hashlib
import json
import os
import random
import struct
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import save_file

from forerun import ForerunError
from forerun.suffix import SuffixDecodingCache
from forerun.suffix.corpus import Corpus, _checksum, fingerprint
from forerun.suffix.logs import read_replies

from support.systems import is_private, symlink

WORDS = {"a": 0, "b": 1}
TEXTS = [[1, 2, 3], [70_000], [4, 4]]


def lists(texts):
    return [text.tolist() for text in texts]


@pytest.fixture
def corpus(tmp_path):
    (result := Corpus(tmp_path / "corpus", WORDS)).add(TEXTS)
    return result


def test_version_1_opens_whole(tmp_path):
    """Written byte by byte from the documented format. Every later release must pass this as it stands."""
    tokenizer = hashlib.sha256(b'[[0, "a"], [1, "b"]]').hexdigest()
    data = struct.pack("<9i", 3, 1, 2, 1, 2, 3, 70_000, 4, 4)
    checksum = hashlib.sha256(tokenizer.encode() + data).hexdigest()
    header = {
        "__metadata__": {"format": "forerun-corpus", "version": "1", "tokenizer": tokenizer, "sha256": checksum},
        "lengths": {"dtype": "I32", "shape": [3], "data_offsets": [0, 12]},
        "tokens": {"dtype": "I32", "shape": [6], "data_offsets": [12, 36]},
    }
    encoded = json.dumps(header).encode().ljust(512)
    (tmp_path / "old").write_bytes(struct.pack("<Q", len(encoded)) + encoded + data)
    assert lists(Corpus(tmp_path / "old", WORDS).read()) == TEXTS


def test_adding_keeps_order_and_moves_a_repeat_to_the_end(corpus):
    corpus.add([[], [9], [70_000]])
    assert lists(corpus.read()) == [[1, 2, 3], [4, 4], [9], [70_000]]


def test_a_new_corpus_is_private_and_an_old_one_keeps_its_mode_and_links(corpus, tmp_path):
    assert is_private(corpus.path)
    corpus.path.chmod(0o640)
    symlink(link := tmp_path / "link", corpus.path)
    Corpus(link, WORDS).add([[8]])
    assert link.is_symlink()
    assert (corpus.path.stat().st_mode & 511, len(corpus.read())) == (416, 4)


def test_a_failed_write_leaves_the_old_file_and_no_litter(corpus, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(ForerunError, match="cannot be written: No space"):
        corpus.add([[8]])
    assert lists(corpus.read()) == TEXTS
    assert {path.name for path in corpus.path.parent.iterdir()} <= {"corpus", "corpus.lock"}


def test_processes_that_write_at_once_lose_nothing(corpus):
    code = "import sys; from forerun.suffix.corpus import Corpus\n"
    code += f"for n in range(25): Corpus(sys.argv[1], {WORDS}).add([[int(sys.argv[2]), n]])"
    writers = [subprocess.Popen([sys.executable, "-c", code, corpus.path, str(number)]) for number in (10, 11, 12)]
    while any(writer.poll() is None for writer in writers):
        assert lists(corpus.read()[:3]) == TEXTS
    assert sorted(lists(corpus.read()[3:])) == [[number, n] for number in (10, 11, 12) for n in range(25)]


def test_what_is_refused_is_left_as_it_is(corpus, tmp_path):
    (tmp_path / "notes").write_text("my notes")
    (tmp_path / "newer").write_bytes(corpus.path.read_bytes().replace(b'"version":"1"', b'"version":"9"'))
    save_file({"weight": np.zeros(3)}, tmp_path / "weights")
    cases = {"corpus": "another tokenizer", "notes": "not a corpus", "weights": "not a corpus", "newer": "version '9'"}
    for name, cause in cases.items():
        before = (tmp_path / name).read_bytes()
        with pytest.raises(ForerunError, match=cause):
            Corpus(tmp_path / name, {"a": 1, "b": 0}).add([[1]])
        assert (tmp_path / name).read_bytes() == before
    for path, cause in ((tmp_path, "not a file"), (tmp_path / "no/corpus", "folder does not exist")):
        with pytest.raises(ForerunError, match=cause):
            Corpus(path, WORDS).read()


def test_fuzzed_files_are_read_whole_or_refused(corpus):
    """`make sanitize` runs this under ASan and UBSan, with many more rounds."""
    chance, sound, refused = random.Random(0), corpus.path.read_bytes(), 0
    splices = [b"", b"\0", b"\xff\xff\xff\x7f", b"-1", b"9" * 12, b"BF16", b"F32", b"U8", b"[]", b"[1,3]", b"null"]
    for _ in range(rounds := int(os.environ.get("FORERUN_FUZZ_ROUNDS", 1500))):
        data = bytearray(sound)
        for _ in range(chance.randint(1, 3)):
            at, splice = chance.randrange(len(sound)), chance.choice([*splices, *[chance.randbytes(1)] * 9])
            data[at : at + chance.choice([len(splice), len(splice), 1, 999])] = splice
        corpus.path.write_bytes(data)
        try:
            assert lists(corpus.read()) == TEXTS
        except ForerunError:
            refused += 1
    assert refused > 0.9 * rounds


def test_fuzzed_contents_under_a_true_checksum_are_indexed_or_refused(corpus):
    chance, outcomes = random.Random(0), set()
    for _ in range(int(os.environ.get("FORERUN_FUZZ_ROUNDS", 1500)) // 5):
        lengths = np.array(chance.choices([0, 1, 2, 9, 9, 9, -9, 2**31 - 1], k=chance.randint(0, 3)), np.int32)
        tokens = np.array(chance.choices([0, 1, 2**31 - 1, -1], [9, 9, 9, 0.2], k=int(lengths.sum()) % 50), np.int32)
        metadata = {"format": "forerun-corpus", "version": "1", "tokenizer": fingerprint(WORDS)}
        save_file(
            {"tokens": tokens, "lengths": lengths},
            corpus.path,
            metadata | {"sha256": _checksum(fingerprint(WORDS), tokens, lengths)},
        )
        try:
            texts = corpus.read()
        except ForerunError:
            outcomes.add("refused")
            continue
        cache = SuffixDecodingCache(4, 2)
        for number, text in enumerate(texts):
            cache.add_cached_response(number, text)
        cache.start_request("reader", [])
        assert set(cache.speculate("reader", tokens, use_tree_spec=True).token_ids) <= set(tokens.tolist())
        assert list(map(len, texts)) == lengths.tolist()
        outcomes.add("read")
    assert outcomes == {"read", "refused"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_logs_give_their_replies_and_never_the_users_words(tmp_path, encoding):
    records = [
        {"messages": [{"role": "user", "content": "secret"}, {"role": "assistant", "content": [{"text": "één"}]}]},
        {"prompt": "secret", "choices": [{"message": {"role": "assistant", "content": "two"}}, {"text": "three"}]},
        {"messages": [{"role": "user", "content": "secret"}], "response": "four"},
        [{"role": "system", "content": "secret"}, {"role": "assistant", "content": None}],
        "five",
        {"from": "human", "text": "secret"},
        {"conversations": [{"from": "human", "value": "secret"}, {"from": "gpt", "value": "six"}]},
        {"messages": [{"author": {"role": "user"}, "text": "secret"}, {"type": "tool", "content": "secret"}]},
        {"role": "assistant", "content": [{"type": "tool_use", "input": {"n": 7}}, {"type": "image"}]},
        {"role": "assistant", "content": None, "tool_calls": [{"function": {"arguments": "eight"}}]},
    ]
    (tmp_path / "log.jsonl").write_bytes("\r\n\r\n".join(map(json.dumps, records)).encode(encoding))
    (tmp_path / "notes.txt").write_bytes("a\r\n\r\nb".encode(encoding))
    assert read_replies(tmp_path / "log.jsonl") == ["één", "two", "three", "four", "five", "six", '{"n": 7}', "eight"]
    assert read_replies(tmp_path / "notes.txt") == ["a\n\nb"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('"a"\n{"prompt": "b"}', "line 2: a record is"),
        ('"a"\n{"text"', "line 2"),
        ('"\\ud800"', "Unicode"),
        ("", "no text"),
        ('{"messages": ["secret", "ok"]}', "who wrote it"),
    ],
)
def test_a_bad_log_is_named_by_line(tmp_path, content, cause):
    (tmp_path / "log.jsonl").write_text(content)
    with pytest.raises(ForerunError, match=cause):
        read_replies(tmp_path / "log.jsonl")


LOGGED = json.dumps({"messages": [{"role": "user", "content": "secret"}, {"role": "assistant", "content": "a"}]})


@pytest.mark.parametrize("name", ["log.txt", "log.md", "log.log", "log"])
@pytest.mark.parametrize(
    "content",
    [
        f"{LOGGED}\n{LOGGED[:-9]}",
        f"{LOGGED[9:]}\n{LOGGED}\n{LOGGED}",
        f"12:00 {LOGGED}\n12:01 {LOGGED}",
        f"My chats\n{LOGGED}",
        '{"speaker": "user", "text": "secret"}\n{"speaker": "bot", "te',
        '{"instruction": "secret", "output": "a"}\n{"instruction": "sec',
        json.dumps([json.loads(LOGGED)], indent=2),
    ],
    ids=["cut at the end", "cut at the start", "prefixed", "titled", "speakers", "Alpaca", "indented"],
)
def test_a_log_under_another_name_is_never_taken_for_prose(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    with pytest.raises(ForerunError, match=r"name it \.jsonl"):
        read_replies(tmp_path / name)


@pytest.mark.parametrize("content", ["Question\n\nWhy, and how?", 'x = {"role": "user"}', "Role, input, output\nAll."])
def test_prose_that_uses_the_words_of_a_log_is_prose(tmp_path, content):
    (tmp_path / "notes").write_text(content)
    assert read_replies(tmp_path / "notes") == [content]
