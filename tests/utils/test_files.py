import subprocess
import sys

import pytest

from forerun import ForerunError
from forerun.utils.files import decode_text, write_atomically

TEXT = "één\n日本 🙂\nthree"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
def test_every_unicode_encoding_reads_the_same(encoding, mark):
    assert decode_text((mark + TEXT.replace("\n", "\r\n")).encode(encoding), "file") == TEXT


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (TEXT.encode("utf-16")[:-1], "line 3: this is not UTF-16"),
        ("\ufeffĊĊ\r\n\ud800b".encode("utf-16-be", "surrogatepass"), "line 2: this is not UTF-16"),
        (b"\xef\xbb\xbfa\n\xe9", "line 2: this is not UTF-8"),
        (b"abcd\0\0ef", "binary"),
    ],
)
def test_damage_is_named_with_its_encoding_and_line(data, cause):
    with pytest.raises(ForerunError, match=cause):
        decode_text(data, "file")


SAVER = """
import pathlib, sys
from forerun.utils.files import write_atomically

def pieces():
    yield bytes(100_000)
    print(flush=True)
    sys.stdin.read()

write_atomically(pathlib.Path(sys.argv[1]), pieces())
"""


@pytest.mark.parametrize("is_killed", [True, False])
def test_a_save_removes_what_a_killed_save_left_and_spares_one_under_way(tmp_path, is_killed):
    (tmp_path / ".forerun-notes").write_text("the user's own")
    command = [sys.executable, "-c", SAVER, tmp_path / "theirs"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        if is_killed:
            process.kill()
            process.wait()
        assert len(list(tmp_path.iterdir())) == 3  # with the partial file and its lock
        (tmp_path / f".forerun-{'0' * 16}.lock").touch()
        write_atomically(tmp_path / "ours", b"data")
    assert {path.name for path in tmp_path.iterdir()} == {".forerun-notes", "ours", *["theirs"] * (not is_killed)}
