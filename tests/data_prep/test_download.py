"""Downloads, from a server on loopback."""

import contextlib
import hashlib
import io
import os
import shutil
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import gdown
import pytest

from drive_leo.data_prep.download import download
from drive_leo.data_prep.lingoqa import prepare_lingoqa
from drive_leo.errors import DriveLeoError
from tests.data_prep.makers import run, write_lingoqa

NAME = "v1.0-mini.tgz"
LARGE = os.urandom(3_000_000)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, body = self.server, self.server.files.get(self.path[1:])
        if server.refusal:
            self.send_response(server.refusal)
            self.end_headers()
            return self.wfile.write(
                b"<html><style>p {}</style><p>Your quota is\n used up &amp; resets at 9.\x1b</p>"
            )
        if body is None:
            return self.send_error(404)
        start = int(self.headers.get("Range", "bytes=0-")[6:].split("-")[0]) if server.ranges else 0
        server.starts.append(start)
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", len(body) - start)
        if start:
            self.send_header("Content-Range", f"bytes {start}-{len(body) - 1}/{len(body)}")
        self.end_headers()
        with contextlib.suppress(ConnectionError):
            self.wfile.write(body[start : server.cut_at])

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.starts, server.cut_at, server.ranges = {}, [], None, True
        server.refusal = None
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def tgz(name="v1.0-mini/scene.json", content=LARGE, kind=tarfile.REGTYPE):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w:gz") as archive:
        member = tarfile.TarInfo(name)
        member.size, member.type = len(content), kind
        archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def fetch(server, out, **options):
    return download("nuscenes-mini", out, accept_terms=True, mirror=server.url, **options)


def test_nothing_is_fetched_before_the_terms_are_accepted(server, tmp_path):
    server.files[NAME] = tgz()
    with pytest.raises(DriveLeoError, match=r"non-commercial.*--accept-terms"):
        run("download", "nuscenes-mini", "--out", tmp_path, "--mirror", server.url)
    assert server.starts == []


def test_lingoqa_arrives_ready_to_prepare_and_is_fetched_once(server, tmp_path):
    part = write_lingoqa(tmp_path / "site") / "evaluation"
    shutil.make_archive(part / "images", "zip", part, "images")
    server.files = {
        f"evaluation/{name}": (part / name).read_bytes() for name in ("val.parquet", "images.zip")
    }
    command = ("download", "lingoqa", "--out", tmp_path / "out", "--part", "evaluation", "--accept-terms")
    for _ in range(2):
        assert "non-commercial" in run(*command, "--mirror", server.url).stderr
    assert len(server.starts) == 2
    assert len(list(tmp_path.glob("out/evaluation/images/val/04/*.jpg"))) == 5
    assert prepare_lingoqa(tmp_path / "out", tmp_path / "scenes").files["val"].questions == 2


@pytest.mark.parametrize("ranges", [True, False])
def test_a_broken_connection_is_resumed(server, tmp_path, ranges):
    server.files[NAME], server.cut_at, server.ranges = tgz(), 2_000_000, ranges
    with pytest.raises(DriveLeoError, match="run the command again"):
        fetch(server, tmp_path)
    assert not (tmp_path / NAME).exists()
    server.cut_at = None
    fetch(server, tmp_path)
    assert (server.starts[-1] > 1_000_000) == ranges
    assert (tmp_path / "v1.0-mini/scene.json").read_bytes() == LARGE


@pytest.mark.parametrize(
    "damage", [lambda good: good[:9000] + b"x" * 9 + good[9009:], lambda good: good[:-9]]
)
def test_a_damaged_file_is_not_unpacked_and_is_fetched_anew(server, tmp_path, damage):
    server.files[NAME] = damage(tgz())
    with pytest.raises(DriveLeoError, match="can't be unpacked"):
        fetch(server, tmp_path)
    assert not (tmp_path / "v1.0-mini").exists()
    server.files[NAME] = tgz()
    assert (fetch(server, tmp_path) / "v1.0-mini/scene.json").read_bytes() == LARGE


@pytest.mark.parametrize("status", [200, 403, 429])
@pytest.mark.parametrize("resuming", [False, True])
def test_the_hosts_own_reason_is_given_and_what_was_fetched_is_kept(server, tmp_path, status, resuming):
    server.files[NAME], server.cut_at = tgz(), 2_000_000
    if resuming:
        with pytest.raises(DriveLeoError):
            fetch(server, tmp_path)
    server.refusal, server.cut_at = status, None
    with pytest.raises(DriveLeoError, match=r": Your quota is used up & resets at 9\.\); run the"):
        fetch(server, tmp_path)
    server.refusal = None
    assert (fetch(server, tmp_path) / "v1.0-mini/scene.json").read_bytes() == LARGE
    assert (server.starts[-1] > 1_000_000) == resuming


def test_google_drives_reason_is_given_whole(monkeypatch, tmp_path):
    """gdown puts it on the third line of its message."""

    def refuse(**options):
        raise gdown.exceptions.FileURLRetrievalError(
            "Failed to retrieve file url:\n\n\tToo many users\n\thave"
        )

    monkeypatch.setattr(gdown, "download_folder", refuse)
    monkeypatch.setattr(gdown, "download", refuse)
    with pytest.raises(DriveLeoError, match="file url: Too many users have"):
        download("lingoqa", tmp_path, accept_terms=True)


def test_checksums(server, tmp_path):
    good, sums = tgz(content=b"[]"), tmp_path / "sums"
    sums.write_text(f"{hashlib.sha256(good).hexdigest()}  {NAME}\n")
    server.files[NAME] = tgz(content=b"{}")
    with pytest.raises(DriveLeoError, match="SHA-256"):
        fetch(server, tmp_path, checksums=sums)
    server.files[NAME] = good
    assert (fetch(server, tmp_path, checksums=sums) / "SHA256SUMS").read_text() == sums.read_text()


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "could not be downloaded"),
        ({NAME: tgz("../escaped", b"x")}, "leads outside"),
        ({NAME: tgz("link", b"", tarfile.SYMTYPE)}, "link or device"),
    ],
)
def test_absent_or_harmful_files_are_refused(server, tmp_path, files, message):
    server.files = files
    with pytest.raises(DriveLeoError, match=message):
        fetch(server, tmp_path / "out")
    assert {path.name for path in tmp_path.rglob("*")} <= {"out", NAME}
