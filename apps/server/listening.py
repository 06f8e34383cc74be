"""Taking a port, loading the model, and serving until a signal."""

import os
import socket
from typing import Any

import uvicorn

from drive_leo.errors import DriveLeoError
from drive_leo.launch.signals import handling_signals
from drive_leo.progress import notify

from .access import made_secret
from .limits import Limits
from .routes import create_app


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=1024)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else "no such host"
        raise DriveLeoError(
            f"Cannot listen on {host}:{port} ({reason}); give another --port or --host."
        ) from None
    # Otherwise each streamed token waits for the last one's acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def web_server(app: Any) -> uvicorn.Server:
    # An idle connection must outlast its client's pool, or it may be closed just as a request sets out on it.
    config = uvicorn.Config(app, log_level="warning", lifespan="off", ws="none", timeout_keep_alive=120)
    return uvicorn.Server(config)


def serve(
    model: str, host: str, port: int, name: str | None, limits: Limits, no_auth: bool = False, **loading: Any
) -> None:
    """Serve until SIGTERM or Ctrl-C, and then until the requests that were let in are answered."""
    key, name = os.environ.get("DRIVE_LEO_API_KEY", "").strip(), name or model
    # The port comes first, since a model takes a while to load.
    with listen(host, port) as listener:
        from drive_leo.inference.loading import load_engine

        address, port = listener.getsockname()[:2]
        if not key and (key := made_secret(address, no_auth) or ""):
            notify(f"Other machines can reach this server, so clients must give the key {key}")
            notify("DRIVE_LEO_API_KEY sets a key of your own, and --no-auth lets anyone in.")
        server = web_server(create_app(load_engine(model, **loading), name, limits, key))
        # uvicorn raises the signal again once it has shut down, which would read as a failure.
        with handling_signals(server.handle_exit):
            print(f"Serving {name} at http://{f'[{host}]' if ':' in host else host}:{port}/v1", flush=True)
            server.run([listener])
