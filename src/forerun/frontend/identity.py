"""Names all that shapes a model's replies, for results that outlive the process and may move to another machine."""

import hashlib
from collections.abc import Iterable

from forerun.frontend.session import Session
from forerun.text.templates import template_source
from forerun.utils.progress import doing

_OPTIONS = ("model_impl", "parse_special", "verify")


def model_identity(session: Session) -> dict[str, str]:
    """By contents, so that a copy of the model, or another download, is the same. It reads every weight."""
    model = session.checkpoint
    with doing(f"taking the checksum of {model.name}"):
        identity = {"weights": _digest(file.data() for file in model.stored_files)}
    identity |= {name: _digest(path.read_bytes() for path in paths) for name, paths in model.settings_files.items()}
    identity["chat template"] = _digest([template_source(model).encode()])
    if model.vision and session.target.tower:
        own = [file for file in model.vision.files if file not in model.stored_files]
        if own or session.args.image_max_tokens:
            identity["vision tower"] = _digest([*(file.data() for file in own), b"%d" % (model.image_max_tokens or 0)])
    if any(model.preset):
        identity["Modelfile"] = _digest([ascii(tuple(model.preset)).encode()])
    identity["kv_dtype"] = f"{8 * session.target.backend.kv_format(session.args.kv_dtype).bytes} bits"
    model.check_unwritten()
    return identity | {name: str(getattr(session.args, name)) for name in _OPTIONS}


def _digest(parts: Iterable[bytes | memoryview]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()[:16]
