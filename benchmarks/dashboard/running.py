"""The dashboard as its command starts it, and timing its page."""

import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

from drive_leo.errors import DriveLeoError

NO_MODEL = "openai:unused"  # Nothing is loaded, and nothing is asked of it.

# From an event's own time to the first frame painted after the page meets a condition, in milliseconds.
TIMER = """([event, condition]) => { window.timed = new Promise((resolve) => {
    addEventListener(event, ({ timeStamp }) => {
        const check = () => eval(condition)
            ? setTimeout(() => resolve(performance.now() - timeStamp)) : requestAnimationFrame(check);
        requestAnimationFrame(check);
    }, { once: true });
}); }"""


@contextmanager
def served(*arguments: object) -> Iterator[str]:
    """Yields its address once the page can be fetched."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [Path(sys.executable).with_name("drive-leo"), "dashboard", *arguments, "--judge", "none"]
    url, opener = f"http://127.0.0.1:{port}/", build_opener(ProxyHandler({}))
    with subprocess.Popen([*map(str, command), f"--port={port}"]) as process:
        try:
            while process.poll() is None:
                with suppress(OSError), opener.open(url):
                    break
                time.sleep(0.05)
            else:
                raise DriveLeoError("The dashboard did not start; its message is above.")
            yield url
        finally:
            process.terminate()
