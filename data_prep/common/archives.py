"""Unpacking zip and tar files: within one folder, within limits, and never half a file."""

import filecmp
import gzip
import hashlib
import os
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import IO

from drive_leo.errors import DriveLeoError, first_line
from drive_leo.progress import track
from drive_leo.storage.files import replacing

from .paths import is_clutter

MAX_UNPACKED_BYTES = 1000**4
MAX_EXPANSION = 100
_ANY_EXPANSION_BELOW = 100 * 1000**2


class DamagedFile(DriveLeoError):
    """A file that fetching again may mend."""


def readable_size(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:,.1f} MB"


def require_space(folder: Path, size: float, what: str) -> None:
    free = shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists())).free
    if size > free:
        raise DriveLeoError(
            f"{what} needs about {readable_size(size)}, but {folder} has {readable_size(free)} free; "
            "make room or give another --out."
        )


@contextmanager
def _reading(archive: Path) -> Iterator[None]:
    try:
        yield
    except (
        zipfile.BadZipFile,
        tarfile.TarError,
        zlib.error,
        gzip.BadGzipFile,
        EOFError,
        RuntimeError,
    ) as error:
        raise DamagedFile(f"{archive} can't be unpacked ({first_line(error)}); download it again.") from None


def _target(archive: Path, name: str, folder: Path) -> Path | None:
    parts = PurePosixPath(name.replace("\\", "/")).parts
    if ".." in parts or PureWindowsPath(name).anchor:
        raise DriveLeoError(f"{archive} holds {name!r}, which leads outside its folder; don't use this file.")
    return folder.joinpath(*parts) if parts and not any(map(is_clutter, parts)) else None


def _check_size(archive: Path, size: int) -> None:
    limit = min(MAX_UNPACKED_BYTES, max(_ANY_EXPANSION_BELOW, MAX_EXPANSION * archive.stat().st_size))
    if size > limit:
        raise DriveLeoError(
            f"{archive} unpacks to {readable_size(size)}, over the limit of {readable_size(limit)} for its "
            "size; if you trust it, unpack it yourself."
        )


def _is_there(target: Path, member: zipfile.ZipInfo, trusted: bool) -> bool:
    if not target.is_file() or target.stat().st_size != member.file_size:
        return False
    checksum = 0
    if not trusted:
        with target.open("rb") as file:
            while block := file.read(10**6):
                checksum = zlib.crc32(block, checksum)
    return trusted or checksum == member.CRC


def _write(source: IO[bytes], target: Path, overwrite: bool) -> None:
    with source, replacing(target) as partial:
        with partial.open("wb") as file:
            shutil.copyfileobj(source, file)
        if not overwrite and target.exists() and not filecmp.cmp(partial, target, shallow=False):
            raise DriveLeoError(
                f"Unpacking would replace {target}, which differs from the archive's; "
                "write somewhere else, or add --overwrite."
            )


def unzip(archive: Path, folder: Path, *, overwrite: bool = False, ours: bool = False) -> None:
    """A link becomes a plain file, so it leads nowhere. Nobody else writes in a folder that is `ours`."""
    with _reading(archive), zipfile.ZipFile(archive) as opened:
        members = [member for member in opened.infolist() if not member.is_dir()]
        _check_size(archive, sum(member.file_size for member in members))
        targets = [(member, _target(archive, member.filename, folder)) for member in members]
        checked = track(targets, f"Checking {archive.name}", "file")
        wanted = [(member, path) for member, path in checked if path and not _is_there(path, member, ours)]
        require_space(folder, sum(member.file_size for member, _ in wanted), f"Unpacking {archive}")
        for member, path in track(wanted, f"Unpacking {archive.name}", "file"):
            _write(opened.open(member), path, overwrite or ours)


def untar(archive: Path, folder: Path, *, overwrite: bool = False) -> None:
    """For a .tgz, whose one checksum is at its end: that is checked before anything is written."""
    with _reading(archive), gzip.open(archive) as stream:
        size = 0
        for block in track(iter(lambda: stream.read(10**6), b""), f"Checking {archive.name}", "MB"):
            size += len(block)
            _check_size(archive, size)
    with _reading(archive), tarfile.open(archive, "r|gz") as opened:
        size = 0
        for member in track(opened, f"Unpacking {archive.name}", "file"):
            target = _target(archive, member.name, folder)
            if not member.isfile() and not member.isdir():
                raise DriveLeoError(
                    f"{archive} holds the link or device {member.name!r}; don't use this file."
                )
            size += member.size  # A sparse member takes more room on disk than in the archive.
            _check_size(archive, size)
            if target and (source := opened.extractfile(member)):
                _write(source, target, overwrite)


def unzip_apart(archives: Sequence[Path], parent: Path, label: str) -> Path:
    """Unpack into a folder named after the contents, so that another archive's files are never reused."""
    digest = hashlib.sha256()
    for archive in archives:
        with _reading(archive), zipfile.ZipFile(archive) as opened:
            digest.update(repr([(member.filename, member.CRC) for member in opened.infolist()]).encode())
    folder = Path(os.path.realpath(parent), f"{label}-{digest.hexdigest()[:8]}")
    for archive in archives:
        unzip(archive, folder, ours=True)
    folder.mkdir(parents=True, exist_ok=True)
    return folder
