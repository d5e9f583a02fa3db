import pytest

from forerun.ops import devices, open_backend


@pytest.fixture(scope="session", params=devices())
def backend(request):
    return open_backend(request.param, threads=3)


@pytest.fixture(scope="session", params=[device for device in devices() if device != "torch"])
def native(request):
    return open_backend(request.param, threads=3)


@pytest.fixture(scope="session")
def reference():
    return open_backend("torch", threads=1)
