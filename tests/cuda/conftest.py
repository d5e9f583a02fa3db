import pytest

from support.pretend_gpu import PretendGpu


@pytest.fixture
def gpu():
    with PretendGpu().installed() as pretend:
        yield pretend
