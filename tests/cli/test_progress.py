import threading

from forerun.models import weights
from forerun.utils import progress

from support.servers import wait_until


def test_a_slow_start_of_the_server_says_what_it_is_doing(forerun, target, notices, monkeypatch):
    def slow_layer(*arguments):
        count = len(notices)
        wait_until(lambda: len(notices) > count + 1)
        return layer(*arguments)

    layer = weights.Layer
    monkeypatch.setattr(weights, "Layer", slow_layer)
    monkeypatch.setattr(progress, "_FIRST", 0.001)
    monkeypatch.setattr(progress, "_EVERY", 0.001)
    monkeypatch.setattr("forerun.server.launch.run", lambda *_: None)
    assert forerun("serve", "--model", target, "--port", 0, "--drafter", "none", "--quantize", "int8")[0] == 0
    steps = {message.partition(" (")[0] for message in notices}
    assert steps >= {f"loading {target} in int8: layer {number} of 3" for number in (1, 2, 3)}
    assert "forerun-progress" not in [thread.name for thread in threading.enumerate()]
