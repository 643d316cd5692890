"""Directories as tars, to and from a guest. The guest is hostile, so what it sends stays where it was asked for."""

import shutil
import tarfile
from pathlib import Path, PurePosixPath
from typing import IO

from .errors import CoppiceError


def add(tar: tarfile.TarFile, path: Path, name: str) -> None:
    """One entry, with no owner. Sockets, pipes and devices are left out."""
    entry = tar.gettarinfo(path, name)
    if entry is None or entry.isdev():
        return
    entry.uid, entry.gid, entry.uname, entry.gname, entry.mtime = 0, 0, "", "", max(0, int(entry.mtime))
    if entry.isreg():
        with path.open("rb") as content:
            tar.addfile(entry, content)
    else:
        tar.addfile(entry)


def pack(directory: Path, into: IO[bytes]) -> None:
    def walk(path: Path, name: str) -> None:
        add(tar, path, name)
        if path.is_dir() and not path.is_symlink():
            for child in sorted(path.iterdir()):
                walk(child, f"{name}/{child.name}")

    if not directory.is_dir():
        raise NotADirectoryError(f"{directory} is not a directory")
    with tarfile.open(fileobj=into, mode="w", format=tarfile.GNU_FORMAT) as tar:
        walk(directory.resolve(), "top")


def _steps(name: str) -> tuple[str, ...]:
    """Below the tar's one top-level entry."""
    steps = PurePosixPath(name).parts
    if name.startswith("/") or any(step == ".." or Path(step).name != step for step in steps):
        raise CoppiceError("guest_protocol_error", f"the archive has {name!r:.200}, which is outside it")
    return steps[0 if name.partition("/")[0] == "." else 1 :]


def _place(top: Path, steps: tuple[str, ...]) -> Path:
    for step in steps:
        if (top := top / step).is_symlink():
            raise CoppiceError("guest_protocol_error", f"the archive would go through the link {top}")
    return top


def _stays_inside(target: str, depth: int) -> bool:
    """A `..` after a name could follow another link, so only those at the start can be counted."""
    steps = PurePosixPath(target).parts
    ups = steps.count("..")
    return bool(target) and not target.startswith("/") and ups <= depth and steps[:ups] == ("..",) * ups


def _unpack_entry(tar: tarfile.TarFile, entry: tarfile.TarInfo, top: Path, steps: tuple[str, ...]) -> None:
    path = _place(top, steps[:-1]) / steps[-1]
    if path.is_symlink() or not path.is_dir():
        path.unlink(missing_ok=True)
    if entry.isdir():
        path.mkdir(exist_ok=True)
    elif entry.issym() and _stays_inside(entry.linkname, len(steps) - 1):
        path.symlink_to(entry.linkname)
    elif entry.islnk():
        path.hardlink_to(_place(top, _steps(entry.linkname)))
    elif entry.isreg() and not entry.issparse() and (content := tar.extractfile(entry)):
        with path.open("xb") as file:
            shutil.copyfileobj(content, file)
        path.chmod(entry.mode & 0o755 | 0o600)


def unpack(archive: IO[bytes], top: Path) -> None:
    """Puts the contents of the tar's directory in `top`, without any link that leads out of it."""
    try:
        with tarfile.open(fileobj=archive, mode="r:") as tar:
            for entry in tar:
                if steps := _steps(entry.name):
                    _unpack_entry(tar, entry, top, steps)
                elif entry.isdir():
                    top.mkdir(parents=True, exist_ok=True)
                else:
                    raise NotADirectoryError(f"{entry.name!r:.200} is not a directory")
    except tarfile.TarError as error:
        raise CoppiceError("guest_protocol_error", f"the archive is damaged: {error}") from error
