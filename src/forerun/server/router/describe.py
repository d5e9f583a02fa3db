"""The program that opens models' files for the router, which so stays small, and safe from a damaged one."""

import logging
from typing import Any

from forerun.errors import HubUnreachableError, ModelError
from forerun.frontend.chat import ChatPreparer
from forerun.frontend.config import EngineConfig
from forerun.frontend.defaults import ModelDefaults
from forerun.frontend.inventory import way_to_run
from forerun.frontend.session import open_model
from forerun.frontend.settings import ModelSettings
from forerun.loader.hub.pins import pinned_revisions
from forerun.ops import WeightFormat
from forerun.server.catalog import card_of, details_of
from forerun.server.router.child import connect, reason_for


def describe(settings: ModelSettings, with_details: bool) -> dict[str, Any]:
    config = EngineConfig(args := settings.engine_args())
    try:
        with pinned_revisions(saves=False):
            spec, _ = way_to_run(model := open_model(config, must_fit=False))
        stored_format = model.stored_format
    except HubUnreachableError:
        raise ModelError(f"{args.model} is not wholly downloaded; run `forerun pull {args.model}`") from None
    kind = config.quantize or model.quantization or stored_format or WeightFormat.FLOAT32
    longest = model.spec.stretched_positions if args.max_model_len else model.spec.max_positions
    max_length = min(args.max_model_len or model.preset.max_length or longest, longest)
    if not with_details:
        return {"card": card_of(model, spec, kind, max_length)}
    (defaults := ModelDefaults(model)).apply(settings.preset())
    no_images = "it runs on transformers' code" if args.model_impl == "transformers" else None
    chats = ChatPreparer(model, defaults, args.tool_call_format, max_length, no_images)
    return {"details": details_of(model, defaults, chats)}


def main() -> None:
    asked, answer, _ = connect()
    logging.getLogger("forerun").setLevel(logging.ERROR)  # loading gives the notices
    for name, values in asked["models"]:
        try:
            answer(describe(ModelSettings(name, values), asked["with_details"]))
        except Exception as error:  # the files may be anything, and one model must not hide the others
            answer({"error": reason_for(error)})


if __name__ == "__main__":
    main()
