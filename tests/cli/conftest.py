import io
import sys

import pytest

from forerun.cli import main


@pytest.fixture
def forerun(capsys, monkeypatch):
    """Runs the command in this process. Returns its status, output and standard error."""

    def run(*arguments, stdin=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_:
            main(list(map(str, arguments)))
        return exit_.value.code, *capsys.readouterr()

    return run
