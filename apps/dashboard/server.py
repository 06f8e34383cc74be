"""Serving the dashboard: where it listens, who may log in, and which files it gives out."""

import ipaddress
import signal
import threading
from urllib.parse import quote

from fastapi.responses import PlainTextResponse
from starlette.middleware import Middleware
from starlette.types import ASGIApp, Receive, Scope, Send

from drive_leo.errors import DriveLeoError
from drive_leo.progress import notify

from .page.layout import build_page, script, theme
from .replay.uploads import MAX_MEGABYTES
from .routes import make_routes
from .views import asset
from .workspace import Workspace

LOOPBACK = "127.0.0.1"
# Gradio's own routes give any upload to any visitor, and fetch addresses on their behalf.
_CLOSED_ROUTES = ("/gradio_api/file", "/gradio_api/proxy")


class _OwnMediaOnly:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        closed = scope["type"] == "http" and any(route in scope["path"] for route in _CLOSED_ROUTES)
        app = PlainTextResponse("The dashboard serves no such file.", 403) if closed else self._app
        await app(scope, receive, send)


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"


class Dashboard:
    """Serves a workspace from a thread, until `close`, which closes the workspace too.

    With no `port` it takes the first free one from 7860. `login` is a user's name and password.
    With `reviewing`, its `url` opens on the Review tab.
    """

    def __init__(
        self,
        workspace: Workspace,
        *,
        host: str = LOOPBACK,
        port: int | None = None,
        login: tuple[str, str] | None = None,
        reviewing: bool = False,
    ) -> None:
        self.workspace = workspace
        self._page = build_page(workspace, can_log_out=bool(login))
        if not _is_loopback(host) and not login:
            notify(f"Anyone who can reach {host} can see these scenes and save answers; consider --login.")
        icon = "data:image/svg+xml," + quote(asset("page/icon.html"))
        try:
            _, url, _ = self._page.launch(
                server_name=host,
                server_port=port,
                auth=login,
                auth_message="The drive-leo dashboard" if login else None,
                theme=theme(),
                css=asset("page/layout.css") + asset("page/panels.css"),
                head=f'<link rel="icon" href="{icon}"><script>{script()}</script>',
                max_file_size=MAX_MEGABYTES * 10**6,
                app_kwargs={"middleware": [Middleware(_OwnMediaOnly)], "routes": make_routes(workspace)},
                footer_links=[],
                prevent_thread_lock=True,
                quiet=True,
                # Each of these could otherwise be switched on by a notebook or a GRADIO_ variable.
                share=False,
                inline=False,
                ssr_mode=False,
                mcp_server=False,
                run_history=False,
                enable_monitoring=False,
                num_workers=0,
            )
        except OSError:
            workspace.close()
            where = f"{host}:{port}" if port else host
            raise DriveLeoError(
                f"The dashboard cannot listen on {where}; give another --port or --host."
            ) from None
        self.url: str = f"{url}?tab=review" if reviewing else url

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
        self._page.close(verbose=False)
        self.workspace.close()
