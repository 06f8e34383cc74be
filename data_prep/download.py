"""Fetching LingoQA and nuScenes mini: the terms, resuming, verifying and unpacking."""

import html
import re
import urllib.error
import urllib.request
from collections.abc import Sequence
from http.client import HTTPException
from pathlib import Path, PurePosixPath
from urllib.parse import urlsplit

from drive_leo.arguments import typed_call
from drive_leo.errors import DriveLeoError, one_line
from drive_leo.progress import notify, progress_bar
from drive_leo.storage.files import StrPath, check_written, file_digest, write_bytes
from drive_leo.storage.outputs import locked
from drive_leo.tables import iter_table

from .common.archives import DamagedFile, untar, unzip
from .common.paths import existing
from .common.results import output_folder

TERMS = {
    "lingoqa": (
        "LingoQA is Wayve's. Its licence allows non-commercial use only, and forbids use in operating a "
        "vehicle. Read it at https://github.com/wayveai/LingoQA"
    ),
    "nuscenes-mini": (
        "nuScenes is Motional's, and is free for non-commercial use only. "
        "Read its terms at https://www.nuscenes.org/terms-of-use"
    ),
}
CHECKSUMS_FILE = "SHA256SUMS"
_NUSCENES_SITE = "https://www.nuscenes.org/data"
_DRIVE_FOLDERS = {
    "evaluation": "1oA7W8-Ej_uJEuUxZIjPP5K8hQGGzYsPq",
    "scenery": "1GiwWGfrM8pO27CYLu_9Uwtdcz0JoqHr7",
    "action": "1QQqBrR3uGDC05Zc11zMeui6Zzl7RvFZg",
}
_TIMEOUT = 60
_PAGE_BYTES = 200_000
_REASON_LENGTH = 500


def terms_of(name: str) -> str:
    if name not in TERMS:
        raise DriveLeoError(f"There is no download named {name!r}; give {' or '.join(TERMS)}.")
    return TERMS[name]


def _file_names(name: str, parts: Sequence[str]) -> list[str]:
    if wrong := [part for part in parts if name != "lingoqa" or part not in _DRIVE_FOLDERS]:
        raise DriveLeoError(f"{name} has no part {wrong[0]!r}; lingoqa's are {', '.join(_DRIVE_FOLDERS)}.")
    if name == "nuscenes-mini":
        return ["v1.0-mini.tgz"]
    return [
        f"{part}/{file}"
        for part in parts or _DRIVE_FOLDERS
        for file in ("val.parquet" if part == "evaluation" else "train.parquet", "images.zip")
    ]


def _drive_address(file: PurePosixPath) -> str:
    import gdown

    folder = _DRIVE_FOLDERS[file.parent.name]
    for entry in gdown.download_folder(
        id=folder, skip_download=True, quiet=True, use_cookies=False, timeout=_TIMEOUT
    ):
        if not isinstance(entry, str) and entry.path == file.name:
            return f"https://drive.google.com/uc?id={entry.id}"
    raise DriveLeoError(
        f"{file.name} is no longer in https://drive.google.com/drive/folders/{folder}; look there."
    )


def _page_text(page: bytes) -> str:
    markup = r"(?is)<(script|style)\b.*?(?:</\1>|$)|<[^<>]*>"
    return one_line(html.unescape(re.sub(markup, " ", page.decode(errors="replace"))), _REASON_LENGTH)


def _refusal(address: str) -> str | None:
    """Why the host gives no file, in its own words. gdown keeps only the status of a refusal."""
    try:
        with urllib.request.urlopen(address, timeout=_TIMEOUT) as reply:
            return _page_in_place(reply.read(_PAGE_BYTES))
    except urllib.error.HTTPError as error:
        with error:
            wait = f" (retry after {error.headers['Retry-After']})" if error.headers["Retry-After"] else ""
            said = f"HTTP {error.code} {error.reason}{wait}: {_page_text(error.read(_PAGE_BYTES))}"
            return one_line(said, _REASON_LENGTH).rstrip(":")
    except (OSError, HTTPException):
        return None


def _page_in_place(start: bytes) -> str | None:
    """Every file that we fetch is gzip, zip or Parquet. Text in its place is the host's message."""
    is_text = b"\0" not in start and not start.startswith((b"\x1f\x8b", b"PK", b"PAR1"))
    return f"the host sent a page instead: {_page_text(start)}" if is_text else None


def _fetch(file: str, site: str | None, target: Path) -> None:
    """gdown keeps the part that it has beside the target, and renames it once it is whole."""
    import gdown

    target.parent.mkdir(parents=True, exist_ok=True)
    with progress_bar(file, None, "B") as bar:
        bar.unit_scale = True

        def advance(done: int, total: int | None) -> None:
            bar.total = total
            bar.update(done - bar.n)

        try:
            address = f"{site.rstrip('/')}/{file}" if site else _drive_address(PurePosixPath(file))
            gdown.download(
                address,
                str(target),
                quiet=True,
                resume=True,
                use_cookies=False,
                progress=advance,
                timeout=_TIMEOUT,
            )
        except (gdown.exceptions.DownloadError, OSError) as error:
            # Google Drive answers with a page even when all is well, and gdown quotes its refusals.
            refusal = _refusal(address) if site else None
            kept = list(target.parent.glob(f"{target.name}*.part"))
            if kept and not refusal and "did not honor" in str(error):
                notify(f"The server can't resume {file}, so it starts again.")
                for part in kept:
                    part.unlink()
                return _fetch(file, site, target)
            reason: str | None = refusal or one_line(str(error), _REASON_LENGTH)
        else:
            with target.open("rb") as fetched:
                if reason := _page_in_place(fetched.read(_PAGE_BYTES)):
                    target.unlink()
    if reason:
        raise DriveLeoError(
            f"{file} could not be downloaded ({reason}); run the command again to go on, "
            f"or fetch it yourself to {target}."
        )


def _read_checksums(path: StrPath) -> dict[str, str]:
    lines = [line.split(maxsplit=1) for line in Path(path).read_text("utf-8-sig", "replace").splitlines()]
    return {
        line[1].strip().removeprefix("*").removeprefix("./"): line[0].lower()
        for line in lines
        if len(line) == 2
    }


def _unpack(target: Path, overwrite: bool) -> None:
    """Reading all of a file checks its own checksums."""
    if target.suffix == ".parquet":
        for _ in iter_table(target, ("question_id", "segment_id", "question")):
            pass
    else:
        (unzip if target.suffix == ".zip" else untar)(target, target.parent, overwrite=overwrite)


def _obtain(
    file: str, site: str | None, target: Path, expected: str | None, seen: str | None, overwrite: bool
) -> str:
    """Fetch a file unless it is there, verify it and unpack it. Returns its checksum."""
    if fetched := not target.exists():
        _fetch(file, site, target)
        check_written(target, target)
    notify(f"Verifying and unpacking {target}.")
    digest = file_digest(target)
    try:
        if digest != (expected or (digest if fetched else seen) or digest):
            raise DamagedFile(f"{target} does not have the expected SHA-256 checksum; download it again.")
        _unpack(target, overwrite)
    except DriveLeoError as error:
        if not isinstance(error, DamagedFile) and target.suffix != ".parquet":
            raise
        if not fetched and not overwrite:
            raise DriveLeoError(
                f"{error} It was there already, so it is kept; --overwrite replaces it."
            ) from None
        target.unlink()
        if fetched:
            raise DriveLeoError(f"{error} It is removed, so the same command fetches it anew.") from None
        return _obtain(file, site, target, expected, seen, overwrite)
    return digest


def _noted(record: Path, overwrite: bool) -> dict[str, str]:
    """The list is only added to, so one of the user's own may be there, but no other file of its name."""
    lines = record.read_bytes().splitlines() if record.exists() else []
    if not overwrite and not all(re.match(rb"[0-9a-fA-F]{64} |#|\s*$", line) for line in lines):
        raise DriveLeoError(f"{record} is not a list of checksums; write somewhere else, or add --overwrite.")
    return _read_checksums(record) if lines else {}


def _note_checksum(record: Path, file: str, digest: str) -> None:
    """Other lines stay as they are, since they may be the user's."""
    lines = record.read_bytes().splitlines() if record.exists() else []
    others = [line for line in lines if line[64:] != f"  {file}".encode()]
    write_bytes(record, b"\n".join([*others, f"{digest}  {file}\n".encode()]))


@typed_call
def download(
    name: str,
    out: StrPath,
    *,
    accept_terms: bool = False,
    parts: Sequence[str] = (),
    mirror: str | None = None,
    checksums: StrPath | None = None,
    overwrite: bool = False,
) -> Path:
    """Download and unpack into `out`. A `mirror` serves the same file names; `checksums` is sha256sum's."""
    terms = terms_of(name)
    if not accept_terms:
        raise DriveLeoError(f"{terms} and, if you agree, add --accept-terms.")
    if mirror and urlsplit(mirror).scheme not in ("http", "https"):
        raise DriveLeoError(f"--mirror is {mirror!r}; give an http or https address.")
    folder, files = output_folder(out), _file_names(name, parts)
    record = folder / CHECKSUMS_FILE
    expected = _read_checksums(existing(checksums)) if checksums else {}
    if unlisted := [file for file in files if checksums and file not in expected]:
        raise DriveLeoError(f"{checksums} has no line for {unlisted[0]}; add it as `sha256sum` writes it.")
    site = mirror or (_NUSCENES_SITE if name == "nuscenes-mini" else None)
    with locked(record):
        seen = _noted(record, overwrite)
        for file in files:
            digest = _obtain(file, site, folder / file, expected.get(file), seen.get(file), overwrite)
            if digest != seen.get(file, digest) and file not in expected and not overwrite:
                raise DriveLeoError(
                    f"{record} has another checksum for {file}; --overwrite accepts the new one."
                )
            if digest != seen.get(file):
                _note_checksum(record, file, digest)
    return folder
