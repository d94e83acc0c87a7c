"""Copies files into and out of a pilot's sandbox. Each appears whole or not at all."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path

from nbexec.errors import suggest
from nbexec.system import user_files

Name = str | os.PathLike[str]
Paths = Name | Iterable[Name]


def stage_in(sandbox: Path, sources: Paths, target: Name | None) -> Path | list[Path]:
    place = sandbox if target is None else _inside(sandbox, target)
    return _stage(sources, _outside, place, _names_folder(target), skip=sandbox.parents[2])


def stage_out(sandbox: Path, sources: Paths, target: Name | None) -> Path | list[Path]:
    place = _outside("." if target is None else target)
    return _stage(sources, lambda name: _inside(sandbox, name), place, _names_folder(target), skip=None)


def _outside(name: Name) -> Path:
    return Path(os.path.abspath(os.path.expanduser(name)))


def _inside(sandbox: Path, name: Name) -> Path:
    path = Path(os.path.normpath(sandbox / name))
    if not path.is_relative_to(sandbox):
        raise ValueError(f"{os.fspath(name)!r} is outside the sandbox {sandbox}. Give a path within it.")
    return path


def _names_folder(target: Name | None) -> bool:
    return target is None or os.fspath(target).endswith(os.sep)


def _stage(
    sources: Paths, locate: Callable[[Name], Path], place: Path, is_folder: bool, skip: Path | None
) -> Path | list[Path]:
    """Copy as `cp -r` does, but merge a folder given a name of its own into a folder of that name."""
    single = isinstance(sources, str | os.PathLike)
    paths = [locate(name) for name in ([sources] if isinstance(sources, str | os.PathLike) else sources)]
    for path in paths:
        if not path.exists():
            near = os.listdir(path.parent) if path.parent.is_dir() else []
            raise FileNotFoundError(f"There is no {path}. Nothing was copied.{suggest(path.name, near)}")
    copies = [
        place / path.name if is_folder or not single or (place.is_dir() and not path.is_dir()) else place
        for path in paths
    ]
    if len(set(copies)) < len(copies):
        raise ValueError(f"Two of these have one name, and would replace each other in {place}.")
    for path, copy in zip(paths, copies, strict=True):
        copy.parent.mkdir(parents=True, exist_ok=True)
        if path.is_dir():
            _copy_folder(path, copy, {copy.resolve(), skip})
        else:
            _copy_file(path, copy)
    return copies[0] if single else copies


def _copy_folder(source: Path, target: Path, left_out: set[Path | None]) -> None:
    def ignore(folder: str, names: list[str]) -> list[str]:  # or a folder that holds its copy never ends
        return [name for name in names if Path(folder, name).resolve() in left_out]

    shutil.copytree(source, target, ignore=ignore, copy_function=_copy_file, dirs_exist_ok=True)


def _copy_file(source: Name, target: Name) -> None:
    with user_files.replacing(target) as partial:
        shutil.copy2(source, partial)
