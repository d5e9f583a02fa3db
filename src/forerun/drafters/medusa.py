"""`medusa:ID`: a head for each depth reads the target's last hidden state."""

from forerun.draft import Setting
from forerun.drafters._head import HeadDrafter, check_source
from forerun.errors import wants_int8
from forerun.heads.medusa import load_medusa


def build(argument: str, setting: Setting, *, quantize: str = "int8") -> HeadDrafter:
    return HeadDrafter(
        load_medusa(check_source("medusa", argument), setting, wants_int8("medusa.quantize", quantize)), setting
    )
