"""The door: until a visitor has logged in, the server gives out the form and nothing else."""

import secrets
from collections.abc import Mapping
from urllib.parse import parse_qsl

from starlette.requests import ClientDisconnect, Request
from starlette.responses import HTMLResponse, PlainTextResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from .templates import render

_LONGEST_FORM = 4096


class Login:
    """Passes on the requests of those who have one of the `logins`, with their name as the scope's `user`."""

    def __init__(self, app: ASGIApp, logins: Mapping[str, str]) -> None:
        self._app, self._logins = app, logins
        self._sessions: dict[str, str] = {}
        # Browsers send a host's cookies to all of its ports, where other dashboards may be.
        self._cookie = f"drive-leo-{secrets.token_hex(4)}"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return
        request = Request(scope, receive)
        session, path = request.cookies.get(self._cookie, ""), scope["path"]
        app: ASGIApp
        if (request.method, path) == ("POST", "/login"):
            app = await self._log_in(request)
        elif path == "/logout":
            self._sessions.pop(session, None)
            app = RedirectResponse("./", 303)
        elif session in self._sessions:
            app, scope["user"] = self._app, self._sessions[session]
        else:
            app = _form(request) if path == "/" else PlainTextResponse("Log in first.", 401)
        await app(scope, receive, send)

    async def _log_in(self, request: Request) -> Response:
        body = b""
        try:
            async for chunk in request.stream():
                if len(body := body + chunk) > _LONGEST_FORM:
                    return _form(request, refused=True)
        except ClientDisconnect:
            return Response(status_code=400)
        fields = dict(parse_qsl(body.decode(errors="replace")))
        name, password = fields.get("username", "").strip(), fields.get("password", "")
        right = secrets.compare_digest(password.encode(), self._logins.get(name, "").encode())
        if not (right and name in self._logins):
            return _form(request, refused=True)
        self._sessions[session := secrets.token_urlsafe()] = name
        response = RedirectResponse(f"./{_place(request)}", 303)
        response.set_cookie(self._cookie, session, httponly=True, samesite="lax")
        return response


def _place(request: Request) -> str:
    """The part of the address that holds the tab and the scene, which must outlast logging in."""
    return f"?{query}" if (query := request.scope["query_string"].decode("latin-1")) else ""


def _form(request: Request, refused: bool = False) -> Response:
    page = render("page/login", "form", _place(request), refused)
    return HTMLResponse(page, 401 if refused else 200, {"Cache-Control": "no-store"})
