"""The chat page: one response, which may run only its own script and talk only to its own server."""

import base64
import hashlib
from pathlib import Path

from starlette.responses import HTMLResponse


def chat_page() -> HTMLResponse:
    page, style, script = (
        Path(__file__).with_name(f"chat.{kind}").read_text("utf-8") for kind in ("html", "css", "js")
    )
    policy = f"default-src 'none'; style-src {_hash(style)}; script-src {_hash(script)}; connect-src 'self'"
    return HTMLResponse(
        page.replace("<style></style>", f"<style>{style}</style>").replace(
            "<script></script>", f"<script>{script}</script>"
        ),
        headers={"Content-Security-Policy": f"{policy}; img-src data:; frame-ancestors 'none'"},
    )


def _hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
