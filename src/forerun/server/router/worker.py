"""The program that serves one of the router's models, on a port and with a key that only the router knows."""

import os
import signal
import sys
import threading
import traceback
from multiprocessing.managers import BaseManager
from pathlib import Path

from forerun.errors import ForerunError
from forerun.frontend.settings import ModelSettings, ServerArgs
from forerun.server.launch import run, serving, take_address
from forerun.server.router.child import connect, reason_for
from forerun.utils.core_lock import share_cores


def _stop_with_the_router(pipe: int) -> None:
    """It writes the numbers of signals, since not every system can send one. If it is killed, the pipe ends."""
    while number := os.read(pipe, 1):
        signal.raise_signal(number[0])
    signal.raise_signal(signal.SIGTERM)


def _die(failure: threading.ExceptHookArgs) -> None:
    """With a thread gone it could answer nothing, and the router replaces only a process that has ended."""
    traceback.print_exception(failure.exc_value)
    os._exit(1)


def main() -> None:
    threading.excepthook = _die
    asked, answer, pipe = connect()
    threading.Thread(target=_stop_with_the_router, args=[pipe], daemon=True).start()
    share_cores(Path(asked["folder"]))
    settings, args = ModelSettings(asked["name"], asked["values"]), ServerArgs(**asked["server"])
    BaseManager.register("responses")
    (shared := BaseManager(("127.0.0.1", asked["responses"]), asked["server"]["api_key"][0].encode())).connect()
    try:
        with (
            take_address("127.0.0.1", 0) as listener,
            serving(settings, args, is_default=True, is_routed=True) as service,
        ):
            served = service.catalog
            served.responses = shared.responses()  # type: ignore[attr-defined]
            [loaded] = served.loaded()
            ready = {
                "pid": os.getpid(),  # on Windows, the router's own child may only have started this process
                "port": listener.getsockname()[1],
                "card": loaded.card,
                "free_on_gpu": served.session.target.backend.free_memory() if loaded.is_on_gpu else None,
            }
            run(service, args, listener, lambda: answer(ready))
    except (ForerunError, MemoryError) as error:
        answer({"error": reason_for(error)})
        sys.exit(1)


if __name__ == "__main__":
    main()
