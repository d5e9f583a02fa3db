import pytest

from support.devices import all_devices, exact_devices
from support.operators import opened


@pytest.fixture(scope="session", params=all_devices())
def backend(request):
    return opened(request.param, threads=3)


@pytest.fixture(scope="session", params=exact_devices())
def native(request):
    return opened(request.param, threads=3)


@pytest.fixture(scope="session")
def reference():
    return opened("torch", threads=1)
