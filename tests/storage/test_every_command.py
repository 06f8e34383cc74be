"""Under default settings no command loses, mixes or half writes anything. Each goes through every row."""

import contextlib
import functools
import io
import os
import shutil
import sys
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import typer

from drive_leo.apps import cli
from drive_leo.data_prep.sample import prepare as sample
from drive_leo.training.launch import train
from tests.storage.limits import write_limit
from tests.storage.writers import ADD_ONLY, NOT_WRITERS, WRITERS, write_inputs
from tests.workflows.search.makers import make_index_model

pytestmark = pytest.mark.xdist_group("every command")

OUT, MINE = Path("out"), b"\nA person's own line.\n"
TIMED = ("*.json", "*.html", "*.bin", "*.pt", "*.pth", "*.md", "sweep.*", "*.sqlite", "index/*")
"""These record times, so that two runs differ."""


class _Quiet(SimpleHTTPRequestHandler):
    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="module")
def names(tiny_model, tmp_path_factory):
    """What the table's capitals stand for, in a working folder with both editions of the inputs."""
    home = tmp_path_factory.mktemp("commands")
    handler = functools.partial(_Quiet, directory=home)
    with pytest.MonkeyPatch.context() as patch, ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        patch.chdir(home)
        patch.setenv("no_proxy", "127.0.0.1")
        patch.setattr(sample, "DRIVES", [sample.DRIVES[0], sample.DRIVES[-1]])
        for edition, folder in enumerate(("first", "second")):
            train("lingoqa-small", write_inputs(home / folder, edition, tiny_model))
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        index = make_index_model(tmp_path_factory.mktemp("index"))
        yield {"MODEL": tiny_model, "INDEX": index, "MIRROR": f"http://127.0.0.1:{server.server_port}"}
        server.shutdown()


class Command:
    """Run as the shell runs it, but in this process. `clean` is what a first run writes."""

    def __init__(self, name, names):
        self.name, self.writer, self._names = name, WRITERS[name], names
        self.saved = Path(f"after {name}")
        shutil.rmtree(OUT, ignore_errors=True)
        before = os.umask(0o027)
        try:
            assert self.run() is None
        finally:
            os.umask(before)
        self.clean, self.modes = held(), {path: path.stat().st_mode & 0o777 for path in held()}
        self.saved.mkdir()
        for path in outputs():
            path.rename(self.saved / path)

    def run(self, *more, inputs="first"):
        """Its one line of error, if it failed. A traceback is raised."""
        words = self.writer.words.replace("{}", inputs)
        words = functools.reduce(lambda text, pair: text.replace(*pair), self._names.items(), words)
        with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as stop:
            patch.setattr(sys, "argv", ["drive-leo", *self.name.split(), *words.split(), *more])
            with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()) as said:
                cli.main()
        error = stop.value.code or None
        assert error is None or (str(error).startswith("error: ") and "\n" not in error), said.getvalue()
        return error

    def restore(self):
        clear()
        shutil.copytree(self.saved, ".", dirs_exist_ok=True)

    @property
    def named(self):
        """The outputs whose names a user could have chosen too."""
        return [path for path in self.clean if path.parent == OUT] or list(self.clean)[:1]


def outputs():
    return [*Path().glob("out"), *Path().glob(".out.*")]


def clear():
    for path in outputs():
        shutil.rmtree(path) if path.is_dir() else path.unlink()


def held():
    files = (path for path in sorted(OUT.rglob("*")) if path.is_file() and not path.name.startswith("."))
    return {path: path.read_bytes() for path in files if "tfevents" not in path.name}


def results(files):
    return {path: None if any(map(path.match, TIMED)) else content for path, content in files.items()}


@pytest.fixture(scope="module", params=WRITERS)
def made(request, names):
    if request.param == "prepare nuscenes":
        pytest.importorskip("nuscenes", reason="the nuscenes extra is not installed")
    return Command(request.param, names)


@pytest.fixture
def command(made):
    yield made
    clear()


def test_every_command_is_in_the_table():
    top = typer.main.get_command(cli.app).commands
    every = {*top, *(f"prepare {name}" for name in top["prepare"].commands)} - {"prepare"}
    assert every == {*WRITERS, *NOT_WRITERS, *ADD_ONLY}


def test_files_follow_the_umask(command):
    assert command.modes and {path: mode for path, mode in command.modes.items() if mode != 0o640} == {}


def test_it_runs_again_over_its_own_work(command):
    command.restore()
    assert command.run() is None
    assert results(held()) == results(command.clean)


def test_a_file_of_unknown_origin_is_refused_and_kept(command):
    for path in command.named:
        clear()
        path.parent.mkdir(parents=True)
        path.write_bytes(MINE)
        assert command.run(), path
        assert held() == {path: MINE}


def test_an_edit_is_never_lost(command):
    for path in command.named:
        command.restore()
        path.write_bytes(edited := path.read_bytes() + MINE)
        command.run()
        assert path.read_bytes() == edited, path


def test_what_other_inputs_gave_is_kept(command):
    command.restore()
    error = command.run(inputs="second")
    if command.writer.adds:
        assert held().keys() >= command.clean.keys()
    else:
        assert held() == command.clean and bool(error) == command.writer.has_inputs


def test_nothing_stale_is_left_once_the_inputs_change(command):
    """It gives what a first run on them would, or else refuses and changes nothing."""

    def swap():
        for old, new in (("first", "swapped"), ("second", "first"), ("swapped", "second")):
            os.rename(old, new)

    command.restore()
    swap()
    try:
        error, again = command.run(), held()
        clear()
        if error:
            assert again == command.clean
        else:
            assert command.run() is None
            # Frames are named for their content and stay, since other scene files may point to them.
            kept = {path for path in again.keys() - held().keys() if "frames" in path.parts}
            assert results({path: again[path] for path in again.keys() - kept}) == results(held())
    finally:
        swap()


def test_a_second_run_at_once_is_refused(command, monkeypatch):
    second, replace = [], os.replace

    def replace_after_a_second_run(source, target):
        if Path(target).absolute() in {path.absolute() for path in (OUT, *command.named)} and not second:
            second.append(None)
            second[0] = command.run(inputs="second")
        replace(source, target)

    monkeypatch.setattr(os, "replace", replace_after_a_second_run)
    assert command.run() is None
    assert "Another run" in second[0]
    assert results(held()) == results(command.clean)


@pytest.mark.parametrize("size", [min, max])
def test_a_failed_write_gets_one_line_and_the_next_run_mends_it(command, size):
    with write_limit(size(filter(None, map(len, command.clean.values()))) * 3 // 4):
        assert command.run()
    assert command.run() is None
    assert results(held()) == results(command.clean)
