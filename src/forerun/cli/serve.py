"""`forerun serve`."""

import os
from typing import Annotated

from typer import Argument, Option

from forerun.cli.options import DRAFTER_HELP, ModelFlags, with_flag_groups
from forerun.errors import OptionError
from forerun.utils.log import warn

_KEY_VARIABLE = "FORERUN_API_KEY"

ToolCallFormat = Annotated[str, Option(help="How the model writes a call, such as hermes. auto reads the template.")]


@with_flag_groups
def serve(
    *,
    name: Annotated[str | None, Argument(metavar="[MODEL]", help="The same as --model.")] = None,
    model: ModelFlags,
    drafter: Annotated[str, Option(help=DRAFTER_HELP)] = "auto",
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    served_model_name: Annotated[
        list[str] | None, Option(help="A name that clients use. Repeatable. By default, --model.")
    ] = None,
    tool_call_format: ToolCallFormat = "auto",
    api_key: Annotated[
        list[str] | None, Option(help=f"A key that clients must send. Repeatable. By default, ${_KEY_VARIABLE}.")
    ] = None,
    allow_origin: Annotated[list[str] | None, Option(help="A web origin whose pages may call it. Repeatable.")] = None,
    allow_host: Annotated[
        list[str] | None, Option(help="A name other than localhost by which it is called on loopback. Repeatable.")
    ] = None,
    full_stats: Annotated[
        bool, Option("--full-stats", help="Give all figures without a cache_salt too, if the clients trust each other.")
    ] = False,
    max_queue: Annotated[int, Option(min=1, help="The most replies that may run or wait at once.")] = 1024,
) -> None:
    """Serve the APIs of OpenAI, Anthropic and Ollama, and a chat page."""
    keys = api_key or ([os.environ[_KEY_VARIABLE]] if _KEY_VARIABLE in os.environ else [])
    if not all(key and key.isascii() and key.isprintable() and key == key.strip() for key in keys):
        raise OptionError(
            f"--api-key or {_KEY_VARIABLE} must be printable ASCII, not empty and with no space around it"
        )
    model.take_name(name)

    from forerun.server.app import build_app
    from forerun.server.launch import run, take_address
    from forerun.server.origins import Hosts, is_loopback, origin_pattern
    from forerun.server.runner import Runner
    from forerun.server.served_model import ServedModel

    origins, hosts = allow_origin or [], [*(allow_host or ())]
    origin_pattern(origins), Hosts(hosts)  # so that a mistake costs no wait for the model
    with take_address(host, port) as listener:
        if host and ":" not in host:  # it may be a name
            hosts.append(host.encode("idna").decode())
        if not (keys or is_loopback(listener.getsockname()[0])):
            warn(f"other machines can reach {host}, and there is no key; set --api-key or {_KEY_VARIABLE}")
        session = model.load(drafter, tool_call_format, logs_progress=True).session
        served, runner = ServedModel(session, served_model_name or model.model), Runner(session, max_queue, full_stats)
        try:
            run(build_app(served, runner, keys, origins, hosts), runner, listener, served.name)
        finally:
            runner.stop()
