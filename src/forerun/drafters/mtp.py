"""`mtp[:ID]`: the target's modules for multi-token prediction, from its own files or from these."""

from forerun.draft import Setting
from forerun.drafters._head import HeadDrafter
from forerun.drafters._precision import draft_precision
from forerun.heads.mtp import load_mtp


def build(argument: str, setting: Setting, *, quantize: str = "auto") -> HeadDrafter:
    return HeadDrafter(load_mtp(argument, setting, draft_precision("mtp", quantize, setting.target.backend)), setting)
