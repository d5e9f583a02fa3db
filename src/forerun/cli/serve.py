"""`forerun serve`."""

import os
import socket
from dataclasses import replace
from typing import Annotated

from typer import Argument, Context, Option

from forerun.cli.options import (
    DRAFTER_HELP,
    ModelFlags,
    PresetFlags,
    ReasoningEffort,
    ServerFlags,
    ToolCallFormat,
    with_flag_groups,
)
from forerun.cli.settings import ConfigPath, settings_of
from forerun.errors import OptionError
from forerun.frontend.settings import OF_ONE_MODEL, ModelSettings, ServerArgs, Settings
from forerun.utils import progress
from forerun.utils.log import notice, warn
from forerun.utils.names import plain_name

_KEY_VARIABLE = "FORERUN_API_KEY"


@with_flag_groups
def serve(
    *,
    context: Context,
    name: Annotated[str | None, Argument(metavar="[MODEL]", help="The only one to serve. The same as --model.")] = None,
    model: ModelFlags,
    server: ServerFlags,
    config: ConfigPath = None,
    default_model: Annotated[str | None, Option(help="The model that answers to any other name.")] = None,
    keep_alive: Annotated[str, Option(help="How long an idle model stays loaded. -1 is for ever.")] = "5m",
    served_model_name: Annotated[
        list[str] | None, Option(help="With MODEL: a name that clients use for it. Repeatable.")
    ] = None,
    system: Annotated[str | None, Option(help="The system message of a chat that brings none.")] = None,
    reasoning_effort: ReasoningEffort = None,
    sampling: PresetFlags,
    drafter: Annotated[str, Option(help=DRAFTER_HELP)] = "auto",
    tool_call_format: ToolCallFormat = "auto",
) -> None:
    """Serve the APIs of OpenAI, Anthropic and Ollama, and a chat page.

    Without MODEL, it offers every model on this machine, and loads each when a request names it.
    """
    settings, name = settings_of(context, name)
    if not server.api_key and _KEY_VARIABLE in os.environ:  # one key, even with spaces. An empty one is a mistake
        settings.server["api_key"] = [os.environ[_KEY_VARIABLE]]
    args = ServerArgs(**settings.server)
    if name is None:
        one_model = [
            *(key for key in OF_ONE_MODEL if key in settings.flags),
            *["served_model_name"] * bool(served_model_name),
        ]
        if one_model:
            raise OptionError(
                f"--{one_model[0].replace('_', '-')} is for one model; name it, as in `forerun serve MODEL`"
            )
    else:
        for flag in ("keep_alive", "max_models"):
            if (source := context.get_parameter_source(flag)) and source.name == "COMMANDLINE":
                raise OptionError(f"--{flag.replace('_', '-')} is for several models, and {name} alone stays loaded")

    from forerun.server.launch import take_address
    from forerun.server.origins import Hosts, is_loopback, origin_pattern

    hosts = [*(args.allow_host or ())]
    origin_pattern(args.allow_origin or ()), Hosts(hosts)  # so that a mistake costs no wait for the model
    with take_address(args.host, args.port) as listener:
        if args.host and ":" not in args.host:  # it may be a name
            args = replace(args, allow_host=[*hosts, args.host.encode("idna").decode()])
        if not (args.api_key or is_loopback(listener.getsockname()[0])):
            warn(f"other machines can reach {args.host}, and there is no key; set --api-key or {_KEY_VARIABLE}")
        if name is None:
            _serve_all(settings, args, listener)
        else:
            own = settings.of(name)
            is_default = plain_name(settings.default_model or "") in map(
                plain_name, [*own.names, *(served_model_name or ())]
            )
            if default_model and not is_default:
                raise OptionError(f"--default-model names {default_model}, and this server has only {name}")
            if served_model_name:
                own = ModelSettings(served_model_name[0], own.values | {"aliases": served_model_name[1:]})
            _serve_one(own, args, listener, is_default)


def _serve_one(settings: ModelSettings, args: ServerArgs, listener: socket.socket, is_default: bool) -> None:
    from forerun.server import launch

    with launch.serving(settings, args, is_default) as service:
        launch.run(service, args, listener, lambda: notice(f"serving {settings.name} at {launch.url_of(listener)}"))


def _serve_all(settings: Settings, args: ServerArgs, listener: socket.socket) -> None:
    from forerun.frontend.config import EngineConfig
    from forerun.server import launch
    from forerun.server.errors import ApiError
    from forerun.server.router.service import Router

    EngineConfig(ModelSettings("", settings.shared()).engine_args())  # or a mistake would hide every model
    with progress.reported(), progress.doing("looking at the models on this machine"):
        router = Router(settings, args)
        router.catalog.refresh()
        count = len(router.catalog.runnable())
    if settings.default_model:
        try:
            router.catalog.find(settings.default_model)
        except ApiError as error:
            raise OptionError(f"the default model cannot be used: {error.message}") from None
    if not count:
        warn("no model on this machine can run; `forerun pull MODEL` downloads one, with no need for a restart")
    offered = f"{count} model{'s' * (count != 1)}, up to {args.max_models} at once,"
    launch.run(router, args, listener, lambda: notice(f"serving {offered} at {launch.url_of(listener)}"))
