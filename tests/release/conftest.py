import pytest

from support import hub, releases


@pytest.fixture(scope="module", params=releases.RELEASES, ids=lambda folder: folder.name)
def release(request, tmp_path_factory):
    """The folder that record.py wrote for one release. Its model is on the hub, under the id that its files name."""
    with hub.running(tmp_path_factory.mktemp("hub")) as running:
        running.publish(releases.TARGET, request.param / "target")
        yield request.param
