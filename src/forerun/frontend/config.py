"""The user's arguments, parsed once. That happens before any download, so that a slip costs none."""

from forerun.drafters import DrafterConfig
from forerun.errors import OptionError, check_choice
from forerun.frontend.args import EngineArgs
from forerun.frontend.prompt_cache import open_folder
from forerun.loader import Checkpoint
from forerun.ops.formats import parse_quantize
from forerun.planner import parse_tree
from forerun.replies.forms import CALL_FORMS
from forerun.text.templates import read_template


class EngineConfig:
    def __init__(self, args: EngineArgs) -> None:
        self.args = args
        self.drafter = DrafterConfig(args.drafter, args.drafter_options or {})
        if args.corpus is not None and "suffix" not in self.drafter.methods:
            raise OptionError(
                f"a corpus is for the drafter suffix, and the drafter is {args.drafter!r}; add suffix, or use auto"
            )
        self.tree = parse_tree(args.tree)  # None for auto
        self.prompt_cache = open_folder(args)
        self.quantize = parse_quantize("quantize", args.quantize)
        self.chat_template = None if args.chat_template is None else read_template(args.chat_template)
        check_choice("tool_call_format", args.tool_call_format, ("auto", *CALL_FORMS))

    def check_fits(self, model: Checkpoint) -> None:
        if (length := self.args.max_model_len or 0) > (positions := model.spec.stretched_positions):
            raise OptionError(f"max_model_len is {length}, but {model.name} has {positions} positions")
