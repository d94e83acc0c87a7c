"""Finds a backend's class by its name."""

from __future__ import annotations

import pkgutil
from collections.abc import Iterable
from typing import Any

from nbexec.backends.base import Backend, BaseBackend, Site
from nbexec.configuration.config import BUILT_IN_BACKENDS
from nbexec.errors import OptionError, SubmitError, suggest

ENTRY_POINT_GROUP = "nbexec.backends"
_THROUGH_PSIJ = ("pbs", "lsf", "cobalt", "flux")
_REMOTE = "nbexec.ssh.backend:RemoteBackend"
_OF_CARRIERS = {
    "pilot": "nbexec.pilot.backend:PilotBackend",
    "resident": "nbexec.resident.backend:ResidentBackend",
}

_registered: dict[str, type[Backend]] = {}


def register(name: str, backend: type[Backend]) -> None:
    """Name a class in this process only, as the conformance suite does."""
    _registered[name] = backend


def _entry_points() -> dict[str, Any]:
    from importlib.metadata import entry_points

    return {point.name: point for point in entry_points(group=ENTRY_POINT_GROUP)}


def names() -> list[str]:
    return [*BUILT_IN_BACKENDS, *_registered, *_entry_points()]


def is_backend(name: str) -> bool:
    family = name.partition(":")[0]
    return family in BUILT_IN_BACKENDS or family in _registered or family in _entry_points()


def unknown(name: str, others: Iterable[str] = ()) -> OptionError:
    known = [*names(), *others]
    hint = f" Write psij:{name.lower()}." if name.lower() in _THROUGH_PSIJ else suggest(name.lower(), known)
    return OptionError(
        f"There is no backend, profile or pilot named {name!r}.{hint} Choose from: {', '.join(known)}."
    )


def _find(name: str) -> type[BaseBackend]:
    family, _, variant = name.partition(":")
    if family in BUILT_IN_BACKENDS:
        if variant and family != "psij":
            raise unknown(name)
        return pkgutil.resolve_name(BUILT_IN_BACKENDS[family])
    if family in _registered:
        return _registered[family]
    if (point := _entry_points().get(family)) is None:
        raise unknown(name)
    try:
        found = point.load()
    except Exception as error:
        raise SubmitError(f"The backend {family!r} ({point.value}) does not load: {error!r}.") from error
    if not (isinstance(found, type) and issubclass(found, Backend)):
        raise SubmitError(
            f"The backend {family!r} ({point.value}) is no subclass of nbexec.backends.Backend."
        )
    return found


def create(site: Site, *, is_carrier: bool = False) -> BaseBackend:
    """Make the backend for a site. A carrier's is named as in `Options.carrier`."""
    built_in = _REMOTE if site.host else _OF_CARRIERS[site.name.partition(":")[0]] if is_carrier else None
    backend = pkgutil.resolve_name(built_in)() if built_in else _find(site.name)()
    backend.site = site
    return backend
