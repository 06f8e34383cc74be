"""Serving the dashboard: where it listens, and who may come in."""

import signal
import socket
import threading
from collections.abc import Mapping
from contextlib import suppress

import uvicorn
from fastapi import FastAPI
from starlette.types import ASGIApp

from drive_leo.arguments import typed_call
from drive_leo.errors import DriveLeoError
from drive_leo.progress import notify

from ..server.access import made_secret
from .login import Login
from .page.layout import mount_page
from .routes import make_routes
from .workspace import Workspace

LOOPBACK = "127.0.0.1"
_PORTS = range(7860, 7960)
_MADE_NAME = "visitor"


def _listen(host: str, port: int | None) -> socket.socket:
    for each in _PORTS if port is None else [port]:
        with suppress(OSError, OverflowError, TypeError):
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            return socket.create_server((host.strip("[]"), each), family=family)
    where = f"{host}:{port}" if port else host
    raise DriveLeoError(f"The dashboard cannot listen on {where}; give another --port or --host.")


def _address(host: str, port: int) -> str:
    name = "localhost" if host.strip("[]") in ("", "0.0.0.0", "::") else host.strip("[]")
    return f"http://{f'[{name}]' if ':' in name else name}:{port}/"


class Dashboard:
    """Serves a workspace from a thread, until `close`, which closes the workspace too.

    With no `port` it takes the first free one from 7860. `logins` holds each reviewer's password by name.
    Without any, and where other machines can come in, it makes one and prints it, unless `no_auth`.
    With `reviewing`, its `url` opens on the Review tab.
    """

    @typed_call
    def __init__(
        self,
        workspace: Workspace,
        *,
        host: str = LOOPBACK,
        port: int | None = None,
        logins: Mapping[str, str] | None = None,
        no_auth: bool = False,
        reviewing: bool = False,
    ) -> None:
        self.workspace, self.logins = workspace, dict(logins or {})
        try:
            listener = _listen(host, port)
        except DriveLeoError:
            workspace.close()
            raise
        if not logins and (password := made_secret(host, no_auth)):
            self.logins = {_MADE_NAME: password}
            notify(
                f"Other machines can reach {host}, so log in as {_MADE_NAME} with the password {password} "
                "(--login sets your own, and --no-auth lets anyone in)."
            )
        pages = FastAPI(openapi_url=None, routes=make_routes(workspace, named=bool(logins)))
        mount_page(pages, workspace, can_log_out=bool(self.logins))
        app: ASGIApp = Login(pages, self.logins) if self.logins else pages
        # The page runs no Python for an event, so Gradio's queue is not started. Routes log their faults.
        settings = uvicorn.Config(
            app, lifespan="off", ws="none", log_config=None, log_level="critical", timeout_graceful_shutdown=1
        )
        self.url = _address(host, listener.getsockname()[1]) + "?tab=review" * reviewing
        self._server = uvicorn.Server(settings)
        self._thread = threading.Thread(target=self._server.run, args=([listener],), daemon=True)
        self._thread.start()

    def wait(self) -> None:
        """Serve until Ctrl-C or SIGTERM, then close, which deletes the uploads."""
        previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
        notify(f"The dashboard is at {self.url} (Ctrl-C stops it).")
        try:
            threading.Event().wait()
        except KeyboardInterrupt:
            pass
        finally:
            signal.signal(signal.SIGTERM, previous)
            self.close()

    def close(self) -> None:
        self._server.should_exit = True
        self._thread.join(5)
        self.workspace.close()
