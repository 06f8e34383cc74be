import threading
from contextlib import ExitStack

import openai
import pytest

from drive_leo.apps.server.listening import listen, web_server
from drive_leo.apps.server.routes import create_app
from drive_leo.inference.loading import load_engine


@pytest.fixture(scope="session")
def engine(tiny_model):
    return load_engine(tiny_model)


@pytest.fixture
def start(engine, monkeypatch):
    """Serve an engine as `tiny`, point OPENAI_BASE_URL at it, and give OpenAI's client for it."""
    with ExitStack() as stack:

        def start(served=engine, limits=None, key=None):
            listener = stack.enter_context(listen("127.0.0.1", 0))
            server = web_server(create_app(served, "tiny", limits, key))
            thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
            thread.start()
            stack.callback(thread.join, 60)
            stack.callback(setattr, server, "should_exit", True)
            monkeypatch.setenv("OPENAI_BASE_URL", f"http://127.0.0.1:{listener.getsockname()[1]}/v1")
            monkeypatch.setenv("OPENAI_API_KEY", key or "none")
            return stack.enter_context(openai.OpenAI(max_retries=0))

        yield start
