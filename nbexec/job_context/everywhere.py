"""Keeps the `%%everywhere` cells that have run here, and runs them again at the start of a job.

What such a cell makes is owned by it, as a module owns its objects. So it travels as an address.
"""

from __future__ import annotations

import ast
import contextlib
import inspect
import os
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from nbexec.configuration import environment
from nbexec.errors import SubmitError
from nbexec.job_context import seeded, settings
from nbexec.job_context.state import applying, outgoing
from nbexec.job_context.tracking.differences import Difference
from nbexec.job_context.tracking.tracker import tracker
from nbexec.serialization import cell_sources, owned
from nbexec.serialization.kinds import FAULTS
from nbexec.serialization.loading import Loader
from nbexec.serialization.message import Message
from nbexec.serialization.owned import Origin, Root
from nbexec.store import Blobs


@dataclass
class EverywhereCell(Message):
    name: str  # of its root
    code: str  # as plain Python, with its lines where they are in the cell
    packed: Sequence[Any]  # its inputs
    parcels: list[tuple[Any, ...]]
    settings: dict[str, bytes]
    generators: dict[str, tuple[str, bytes]]
    folder: str
    blobs: list[str]
    key: str  # of its code and its inputs
    variables: dict[str, str | None] = field(default_factory=dict)  # of the environment, that it named
    owns: list[str] = field(default_factory=list)
    needs: list[str] = field(default_factory=list)
    number: int | None = None  # as in In[3]
    uses_shell: bool = True  # it has a magic, or calls `get_ipython`
    packages: list[str] | None = (
        None  # that it uses, with the roots of the earlier cells whose objects it uses
    )
    makes_objects: bool = False  # else it is run for what it does to those


@dataclass
class Ran:
    cell: EverywhereCell
    store: Blobs
    sent: list[Difference] = field(default_factory=list)  # the changes to modules that go before it
    made: list[Difference] = field(default_factory=list)  # those that it made itself
    cell_id: str | None = None  # the front end's


ran: list[Ran] = tracker.everywhere


def own(cell: EverywhereCell, namespace: dict[str, Any]) -> None:
    holder = types.ModuleType(cell.name)
    vars(holder).update({name: namespace[name] for name in cell.owns if name in namespace})
    root = Root(cell.name, Origin.USER, next(tracker.baselines.clock))
    root.needs = frozenset(cell.needs)
    tracker.baselines.add([(root, holder)])
    outgoing.note_leaves()


def drop(each: Ran) -> None:
    ran.remove(each)
    tracker.imports.undo(each.made)
    if root := owned.roots.pop(each.cell.name, None):
        tracker.baselines.forget(root)


def pack(blobs: Blobs) -> list[dict[str, Any]]:
    for each in ran:
        for name in (name for name in each.cell.blobs if not blobs.keep(name)):
            if not each.store.keep(name):
                raise SubmitError(
                    f"The inputs of the %%everywhere cell `{title(each.cell)}` are no longer in the store. "
                    "Run that cell again. Nothing was submitted."
                )
            blobs.put(each.store.map(name))
    return [each.cell.to_dict() for each in ran]


def title(cell: EverywhereCell) -> str:
    return next((line.strip() for line in cell.code.splitlines() if line.strip()), "")[:40]


def run_all(
    stored: Iterable[dict[str, Any]],
    packages: list[str] | None,
    blobs: Blobs,
    namespace: dict[str, Any],
    need_shell: Callable[[], object],
) -> None:
    """Run the cells that have not run in this process, and drop those that the kernel no longer has.

    A cell that fails raises here only if it was to change something that the job uses, which `packages`
    tells. Otherwise its error is raised if the job ever looks for one of its objects.
    """
    cells = {cell.name: cell for cell in map(EverywhereCell.from_dict, stored)}
    for each in list(ran):
        if cells.pop(each.cell.name, None) is None:
            drop(each)
    owned.failed_roots.clear()
    for cell in cells.values():
        if cell.uses_shell:
            need_shell()
        before = dict(namespace)
        try:
            ran.append(_repeat(cell, blobs, namespace))
        except FAULTS as error:
            owned.failed_roots[cell.name] = error
            namespace.update(before)
            for name in namespace.keys() - before.keys():
                del namespace[name]
            if cell.packages is None:
                raise
            shared = {*cell.packages} if packages is None else {*cell.packages} & {*packages}
            is_needed = not cell.makes_objects or any(each.startswith(owned.EVERYWHERE) for each in shared)
            if shared and is_needed:
                raise
            if shared and cell.name not in (packages or ()):
                applying.say(
                    f"The %%everywhere cell `{title(cell)}` failed in this job ({type(error).__name__}: "
                    f"{error}), so it has set nothing in {', '.join(sorted(shared))} here."
                )


def _repeat(cell: EverywhereCell, blobs: Blobs, namespace: dict[str, Any]) -> Ran:
    record = Ran(cell, blobs)
    settings.apply(cell.settings)
    loader = Loader(blobs, namespace, bind=namespace)
    applying.apply((), cell.parcels)
    namespace.update(loader.load_inputs(cell.packed, applying.apply_attached)[0])
    with _as_it_was(cell), tracker.imports.absorbing(record.made):
        _run(cell, namespace)
    own(cell, namespace)
    return record


@contextlib.contextmanager
def _as_it_was(cell: EverywhereCell) -> Iterator[None]:
    """Give a block the folder, variables and generators that the cell had, and then the job's again."""
    folder, variables = os.getcwd(), dict(os.environ)
    with contextlib.suppress(OSError):  # on another machine
        os.chdir(cell.folder or folder)
    environment.update(cell.variables)
    for name, state in cell.generators.items():
        seeded.restore(name, seeded.State(*state))
    try:
        yield
    finally:
        seeded.cancel_restores()
        os.chdir(folder)
        environment.update(
            {name: value for name, value in variables.items() if os.environ.get(name) != value}
        )


def _run(cell: EverywhereCell, namespace: dict[str, Any]) -> None:
    filename = f"<{cell.name.rpartition(' ')[0]}>"
    cell_sources.install({filename: cell.code})
    if cell.number:
        cell_sources.name(filename, cell.number)
    code = compile(cell.code, filename, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
    if inspect.iscoroutine(result := eval(code, namespace)):
        import asyncio

        asyncio.run(result)


def line_of(error: BaseException) -> str:
    """Return the line of an `%%everywhere` cell that raised, if one did."""
    import traceback

    frames = traceback.extract_tb(error.__traceback__)
    own = next((each for each in frames if each.filename.startswith(f"<{owned.EVERYWHERE}")), None)
    return f"line {own.lineno}, `{own.line}`" if own else ""
