"""`medusa:ID`: a head for each depth reads the target's last hidden state."""

from forerun.draft import Setting
from forerun.drafters._head import HeadDrafter, check_source
from forerun.drafters._precision import draft_precision
from forerun.heads.medusa import load_medusa


def build(argument: str, setting: Setting, *, quantize: str = "auto") -> HeadDrafter:
    return HeadDrafter(
        load_medusa(
            check_source("medusa", argument), setting, draft_precision("medusa", quantize, setting.target.backend)
        ),
        setting,
    )
