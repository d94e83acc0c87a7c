"""Packs the chosen changes for the other side, which is a job or its kernel.

A change that holds the notebook's code or objects is pickled together with the variables, so that each object
stays one. The others go in parcels. A parcel is opened only once its module has been imported there.
"""

from __future__ import annotations

from collections.abc import Container, Iterable
from typing import Any, NamedTuple

from nbexec.job_context.state.selection import Chosen
from nbexec.serialization.dumping import to_bytes
from nbexec.serialization.owned import Origin
from nbexec.serialization.references import Refer


class Parcel(NamedTuple):
    """Some modules' changes, pickled apart. It is stored as a plain tuple."""

    modules: list[str]
    settings: list[str]  # the changes in it that the user means, spelled out
    data: bytes


def divide(
    chosen: Iterable[Chosen], objects: Container[int], *, with_users: bool
) -> tuple[list[Chosen], list[Chosen]]:
    """Return those that go with the variables, and the others. `objects` has the variables' ids."""
    together: list[Chosen] = []
    apart: list[Chosen] = []
    chosen = sorted(chosen, key=lambda each: (each.change.place.changed_at, each.change.place.depth))
    for each in chosen:
        is_users = each.change.place.root.origin is Origin.USER
        shares = each.holds_notebook_code or any(key in objects for key in each.ids)
        (together if shares or (with_users and is_users) else apart).append(each)
    return together, apart


def parcels(chosen: Iterable[Chosen]) -> list[tuple[Any, ...]]:
    """Make one for each module, or for several whose changes share an object."""
    groups: list[tuple[set[Any], list[Chosen]]] = []
    for each in chosen:
        keys = {each.change.place.root.name, *each.ids}
        linked = [group for group in groups if not keys.isdisjoint(group[0])]
        groups = [group for group in groups if keys.isdisjoint(group[0])]
        members = [member for _, others in linked for member in others]
        groups.append((keys.union(*(others for others, _ in linked)), [*members, each]))
    return [tuple(_parcel(members)) for _, members in groups]


def _parcel(members: list[Chosen]) -> Parcel:
    changes = [each.change.as_patch() for each in members]
    modules = sorted({each.change.place.root.name for each in members})
    settings = [str(each.change) for each in members if each.is_setting]
    return Parcel(modules, settings, to_bytes(changes, Refer.TO_ALL, reopens=True))
