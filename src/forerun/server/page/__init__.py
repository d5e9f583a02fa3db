"""The chat page. It may run only its own scripts, and talk only to its own server."""

from pathlib import Path

from starlette.responses import FileResponse

_FOLDER = Path(__file__).parent
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_POLICY = "default-src 'none'; style-src 'self'; script-src 'self'; connect-src 'self'; img-src data: blob:"
_HEADERS = {"Content-Security-Policy": f"{_POLICY}; frame-ancestors 'none'", "Cache-Control": "no-cache"}

FILES = {"/": _FOLDER / "chat.html"} | {
    f"/page/{file.relative_to(_FOLDER).as_posix()}": file
    for file in _FOLDER.rglob("*")
    if file.suffix in (".css", ".js")
}


def page_file(path: str) -> FileResponse:
    return FileResponse(FILES[path], headers=_HEADERS, media_type=_TYPES[FILES[path].suffix])
