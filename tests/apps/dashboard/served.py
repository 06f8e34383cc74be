"""What the tests in the browser share."""

import socket

from drive_leo.apps.dashboard.workspace import Workspace
from tests.apps.dashboard.footage import saved


class Served:
    """A dashboard that can be stopped, and started afresh at the same address."""

    def __init__(self, files, model, labels, judge="none", logins=None):
        # Not the first free port, which another test's dashboard could take while this one is stopped.
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.model, self.labels, self.port = model, labels, probe.getsockname()[1]
        self._workspace = lambda: Workspace(files[0], model, files[1], judge=judge, save_to=labels)
        self._logins = logins
        self.start()

    def start(self):
        from drive_leo.apps.dashboard.server import Dashboard

        self.dashboard = Dashboard(self._workspace(), port=self.port, logins=self._logins)
        self.url = self.dashboard.url

    def stop(self):
        self.dashboard.close()


def on_disk(page, served):
    page.wait_for_function("sessionStorage['leo-queue'] == '[]'")
    return saved(served.labels)


def type_in(page, name, text):
    page.locator(f"#{name} textarea").fill(text)
    page.keyboard.press("Enter")
