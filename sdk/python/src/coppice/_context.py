"""A Dockerfile's context as a tar, without what its `.dockerignore` names."""

import posixpath
import re
import tarfile
from pathlib import Path
from typing import IO, NamedTuple

from . import _archive
from .inputs import read_text

_TOKEN = re.compile(r"\*\*/?|\[[^]]*]|\\?.", re.DOTALL)
_WILDCARDS = {"**/": "(.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}


class _Pattern(NamedTuple):
    regex: re.Pattern[str]
    start: str
    """What comes before its first wildcard."""
    is_exception: bool


def _translate(token: re.Match[str]) -> str:
    text = token[0]
    return _WILDCARDS.get(text) or (text if text.startswith("[") else re.escape(text[-1]))


def _patterns(path: Path) -> list[_Pattern]:
    patterns = []
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if line.startswith("#") or not (line := line.strip()):
            continue
        text = posixpath.normpath(line.removeprefix("!").strip()).lstrip("/")
        try:
            regex = re.compile(_TOKEN.sub(_translate, text) + r"(/|\Z)", re.DOTALL)
        except re.error as error:
            raise ValueError(f"{path}, line {number}: the pattern is malformed") from error
        patterns.append(_Pattern(regex, re.split(r"[*?[\\]", text)[0], line.startswith("!")))
    return patterns


def pack(dockerfile: Path, top: Path, into: IO[bytes]) -> None:
    lists = [dockerfile.with_name(f"{dockerfile.name}.dockerignore"), top / ".dockerignore"]
    patterns = next((_patterns(path) for path in lists if path.exists()), [])
    spared = [pattern.start for pattern in patterns if pattern.is_exception]

    def walk(directory: Path, prefix: str) -> None:
        for path in sorted(directory.iterdir()):
            name = prefix + path.name
            is_wanted = next((it.is_exception for it in reversed(patterns) if it.regex.match(name)), True)
            if is_wanted:
                _archive.add(tar, path, name)
            may_spare = any(start.startswith(f"{name}/") or f"{name}/".startswith(start) for start in spared)
            if (is_wanted or may_spare) and path.is_dir() and not path.is_symlink():
                walk(path, f"{name}/")

    with tarfile.open(fileobj=into, mode="w", format=tarfile.GNU_FORMAT) as tar:
        walk(top, "")
