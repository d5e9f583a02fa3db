"""`mtp[:ID]`: the target's modules for multi-token prediction, from its own files or from these."""

from forerun.draft import Setting
from forerun.drafters._head import HeadDrafter
from forerun.errors import wants_int8
from forerun.heads.mtp import load_mtp


def build(argument: str, setting: Setting, *, quantize: str = "int8") -> HeadDrafter:
    return HeadDrafter(load_mtp(argument, setting, wants_int8("mtp.quantize", quantize)), setting)
