"""A scripted OpenAI-compatible server on loopback, for what a real one cannot be made to do."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

KEY = "sk-not-a-real-key-0123456789"


def completion(text, finish_reason="stop", **message):
    choice = {"index": 0, "finish_reason": finish_reason, "message": {"content": text, **message}}
    return 200, {"choices": [choice], "usage": {"prompt_tokens": 7, "completion_tokens": 2}}


def failure(status, message="no"):
    return status, {"error": {"message": message}}


@contextmanager
def mock_endpoint(monkeypatch, reply):
    """Point OPENAI_BASE_URL at `reply(request)`, which gives a text, `completion(...)` or `failure(...)`.

    None hangs up. Yields the list of the requests' bodies.
    """
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            requests.append(request := json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            keyed = self.headers["Authorization"] == f"Bearer {KEY}"
            given = reply(request) if keyed else failure(401, self.headers["Authorization"])
            if given is None:
                return
            status, body = completion(given) if isinstance(given, str) else given
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Retry-After-Ms", "1")
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 64

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("OPENAI_BASE_URL", f"http://127.0.0.1:{server.server_port}/v1")
        monkeypatch.setenv("OPENAI_API_KEY", KEY)
        try:
            yield requests
        finally:
            server.shutdown()
