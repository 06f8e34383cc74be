"""Who may come in. The servers here listen on this machine alone."""

import socket
from contextlib import closing

import httpx
import pytest

from drive_leo.apps.dashboard import server

PATHS = (
    "openapi.json config docs theme.css manifest.json favicon.ico assets/x static/x gradio_api/info media/x"
)


@pytest.fixture
def open_to_others(workspace, monkeypatch, request):
    """As with --host 0.0.0.0, but for the address that is bound."""

    def served(**options):
        monkeypatch.setattr(server, "_listen", lambda *_: socket.create_server(("127.0.0.1", 0)))
        dashboard = server.Dashboard(workspace, host="0.0.0.0", **options)
        request.addfinalizer(dashboard.close)
        return dashboard, closing(httpx.Client(base_url=dashboard.url, trust_env=False))

    return served


def test_off_loopback_it_makes_a_login_and_serves_nothing_before_it(open_to_others, workspace, capsys):
    dashboard, opened = open_to_others()
    ((name, password),) = dashboard.logins.items()
    assert f"log in as {name} with the password {password} " in capsys.readouterr().err
    link = workspace.media.picture(workspace.index[0].frames[0], 64)
    with opened as client:
        for path in (*PATHS.split(), link, "leo/status", "leo/part", "gradio_api/upload"):
            assert {client.get(path).status_code, client.post(path, json={}).status_code} == {401}
        form = client.get('?scene="><b>').text
        assert 'type="password"' in form and "gradio" not in form and '"><b>' not in form
        for wrong in ({"username": name, "password": "é"}, {"username": "nobody", "password": ""}, {}):
            assert client.post("login", data=wrong).status_code == 401
        right = client.post("login?tab=review", data={"username": name, "password": password})
        assert right.headers["location"] == "./?tab=review" and client.get(link).status_code == 200
        # The name is nobody's own, so no answer is put down to it.
        assert client.post("leo/status", json={}).json()["user"] is None
        assert client.get("openapi.json").status_code == 404
        assert client.get(f"gradio_api/file={workspace.index.path}").status_code == 403
        client.get("logout")
        assert client.get(link).status_code == 401


def test_no_auth_lets_anyone_in(open_to_others):
    with open_to_others(no_auth=True)[1] as client:
        assert client.post("leo/status", json={}).status_code == 200
