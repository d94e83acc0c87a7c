"""Brings what a resident holds into the kernel, for a cell that needs it or for `%jobs attach`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from nbexec.cells.analysis.facts import Binding, CellFacts, Read
from nbexec.cells.kernel import interrupts
from nbexec.cells.kernel.name_states import Lost, Remote, Wanted
from nbexec.cells.kernel.name_table import NameTable
from nbexec.cells.kernel.pairing import Pairing
from nbexec.cells.kernel.resident_cell import ResidentCell
from nbexec.cells.kernel.resident_plan import FetchPlan
from nbexec.cells.messages import CellItem
from nbexec.client import residents
from nbexec.client.executor import Executor, resident_of
from nbexec.client.job import job_for
from nbexec.client.submission import Task, submit
from nbexec.configuration.options import Options
from nbexec.notebook.session import Session
from nbexec.objects.reach import Reach
from nbexec.serialization.kinds import quoted, type_name
from nbexec.store import Payload, current_store, job_kinds
from nbexec.system.units import format_size


def start(session: Session, pairing: Pairing, make_plan: Callable[[], FetchPlan]) -> ResidentCell | None:
    """Submit a fetch and return it, or None if the resident has ended."""
    carrier = session.pairings.carrier(pairing)
    if carrier is None or carrier.state.final:
        return None
    blobs = current_store().blobs
    with contextlib.ExitStack() as rest, blobs.staging(), residents.visit(Options(on=pairing.name)) as visit:
        assert isinstance(visit, residents.ResidentVisit)
        if not (visit.is_alive and visit.newest and visit.newest.id == carrier.id):
            return None
        plan = make_plan()
        payload = Payload(CellItem(plan.sent.dumps(), {}, "", "").dumps(), plan.blobs)
        # The resident gives each change once, so a fetch that it may have seen must be merged.
        rest.enter_context(interrupts.deferred())
        (handle,) = submit([Task(job_kinds.FETCH, payload, "fetch")], visit.start())
        plan.commit()
        session.take_on(plan.cell, job_for(handle))
    return plan.cell


def only_for_calls(table: NameTable, facts: CellFacts) -> set[str]:
    """Return the remote names that can stay, since the cell only gives functions to their resident."""
    if not (remote := table.remote()):
        return set()
    direct = {site.name for site, _ in facts.sites if isinstance(site, Read | Binding)}
    named = {resident_of(each) for each in map(table.namespace.get, direct) if type(each) is Executor}
    is_any = any(call.name in ("Executor", "options") and "on" in call.named for call in facts.calls)
    return {
        name
        for name, each in remote.items()
        if not each.holder.is_part and (is_any or each.holder.name in named)
    } - direct


def why_it_stays(remote: Remote, name: str) -> str:
    """Say why a remote value cannot be had in the kernel, if that is known."""
    pairing: Any = remote.holder
    return str(
        remote.why or (not pairing.is_part and name in pairing.remote and pairing.remote[name].why) or ""
    )


def advice(name: str, remote: Remote) -> str:
    pairing: Any = remote.holder
    if pairing.is_part:
        return f"`{name}` is {pairing.where}, where {pairing.title} left it. A cell that names it brings it."
    if why := why_it_stays(remote, name):
        return f"`{name}` is on {pairing.title}, and cannot come here: {why}. {_use_there(pairing)}"
    return f"`{name}` is on {pairing.title}. A cell that names it fetches it."


def explain_absence(table: NameTable, error: BaseException | None) -> str:
    """Say where a variable is, if this error is for want of it. `globals()` raises a KeyError."""
    name = error.name if type(error) is NameError else None
    if type(error) is KeyError and error.args:
        name = error.args[0]
    elif type(error) is AttributeError and getattr(error.obj, "__dict__", None) is table.namespace:
        name = error.name
    if type(name) is not str or not isinstance(state := table.state(name), Lost | Remote):
        return ""
    return state.error if isinstance(state, Lost) else advice(name, state)


def list_too(table: NameTable, magic: Callable[[str], Any], line: str = "") -> Any:
    """Run `%whos` or its like, and have it list the names whose values are elsewhere too."""
    entries = {
        name: _entry(name, remote) for name, remote in table.remote().items() if name not in table.namespace
    }
    table.namespace.update(entries)
    try:
        return magic(line)
    finally:
        for name in entries:
            del table.namespace[name]


def _entry(name: str, remote: Remote) -> object:
    """Make what `%whos` shows as a row. It would look into an object whose type is called just `list`."""
    kind, size = remote.holder.describe(name)
    text = f"{format_size(size)} {remote.holder.where}" if size else remote.holder.where
    return type(f"({kind.rpartition('.')[2] or 'value'})", (), {"__str__": lambda _: text})()


def refusal(session: Session, wanted: Wanted) -> str:
    """Say so if the code needs an object whose changes cannot come back."""
    pairing = wanted.holder
    for value in wanted.stale:
        if why := pairing.why_stale(value):
            what = quoted(_holders(session, [value])) or f"a {type_name(value)}"
            where = f"The latest state of {what} is on {pairing.title}"
            return f"{where}, and cannot come here: {why}. {_use_there(pairing)}"
    return ""


def _use_there(pairing: Pairing) -> str:
    return f"Use it in a cell that starts with `%%submit --on {pairing.name}`."


def _holders(session: Session, values: Sequence[Any]) -> list[str]:
    namespace, ids = session.table.namespace, set(map(id, values))
    names = {name for each in session.table.holders for name in each.names_there()} & namespace.keys()
    names |= {name for name, value in namespace.items() if id(value) in ids and name[:1] != "_"}
    return [n for n in sorted(names) if not ids.isdisjoint(Reach(namespace, {}).add([namespace[n]]).seen)]


def describe(session: Session, wanted: Wanted) -> str:
    pairing = wanted.holder
    names = quoted([*wanted.names, *_holders(session, wanted.stale)][:5]) or "some changed objects"
    size = sum(pairing.remote[name].size for name in wanted.names if name in pairing.remote)
    return f"{names}{f' ({format_size(size)})' if size and not wanted.stale else ''} from {pairing.title}"
