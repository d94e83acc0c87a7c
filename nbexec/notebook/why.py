"""`%jobs why NAME` tells which job made a variable, from what, and what has changed since."""

from __future__ import annotations

import builtins
import contextlib
import dataclasses
import itertools
import os
import textwrap
import time
from collections.abc import Iterator, Sequence
from typing import Any

from nbexec.cells.analysis import ipython_syntax
from nbexec.cells.job_namespace import JobNamespace
from nbexec.cells.kernel.name_states import Pending, Remote
from nbexec.cells.kernel.name_table import NameTable
from nbexec.cells.messages import read_input
from nbexec.client import downloads, history, lookup, proofs, provenance, search
from nbexec.client.group import JobGroup, handles_of
from nbexec.client.job import Job
from nbexec.configuration import secrets
from nbexec.configuration.options import Options
from nbexec.errors import NbexecError, OptionError, UnknownJob, suggest
from nbexec.notebook.session import Session, title_of
from nbexec.objects.descriptions import describe, in_words
from nbexec.objects.fingerprint import Fingerprint
from nbexec.serialization.dumping import copy_of
from nbexec.serialization.kinds import FAULTS, quoted
from nbexec.serialization.loading import ClassRegistry
from nbexec.store import JobFolder, current_store, job_kinds
from nbexec.store import trace as traces
from nbexec.store.journal import Journal
from nbexec.store.notebooks import saved_cells, this_notebook
from nbexec.store.sync import left
from nbexec.system import file_versions, git
from nbexec.system.units import first_few, first_lines, format_duration
from nbexec.worker.reuse import Purpose

_MOST_LISTED = 12
_MOST_ITEMS = 200  # of a sweep, whose files are compared


def explain(session: Session, names: Sequence[str]) -> None:
    if not names:
        raise OptionError("Say which variable, as in `%jobs why model`.")
    session.table.makers.forget_rebound()
    print("\n\n".join(_of_name(session.table, name.strip("`,")) for name in names))


def _of_name(table: NameTable, name: str) -> str:
    state = table.state(name)
    job_id = state.submission.id if isinstance(state, Pending) else table.makers.of(name)
    if job_id:
        try:
            target = lookup.find(job_id)
        except UnknownJob:
            return f"`{name}` was made by job {job_id}, which has been removed from the store."
        verb = "is to be set" if isinstance(state, Pending) else "was made"
        return _account(table, target, f"`{name}` {verb} by {title_of(target)}.", name)
    if folder := _last_to_set(name):
        target = lookup.find(search.listed_id(folder.record))
        if name in table.namespace:
            lead = f"`{name}` is no job's value now: a plain cell has set it. It was last made"
        else:
            lead = (
                f"`{name}` was made"
                if isinstance(state, Remote)
                else f"This kernel has no `{name}`. It was made"
            )
        return _account(table, target, f"{lead} by {title_of(target)}.")
    if name in table.namespace:
        return f"No submitted cell of this notebook made `{name}`. It comes from a plain cell."
    try:
        target = lookup.find(name)
    except UnknownJob:
        hint = suggest(name, [each for each in table.namespace if table.makers.of(each)])
        raise OptionError(
            f"There is no variable `{name}`, and no job of this notebook made one.{hint}"
        ) from None
    return _account(table, target, f"There is no variable `{name}`. This is {title_of(target)}.")


def _last_to_set(name: str) -> JobFolder | None:
    """Search the jobs of this notebook's earlier kernels too. Those of earlier releases name no notebook."""
    store, notebook = current_store(), this_notebook()
    listed = {each.job for each in Journal(store, notebook).entries()}
    for folder in reversed(search.oldest_first(store)):
        record, meta = folder.record, folder.record.meta
        is_ours = (
            meta.notebook == notebook.path if meta.notebook else history.home_of(folder) == notebook.folder
        )
        if job_kinds.of(record).has_variables and (is_ours or folder.id in listed):
            outcome = folder.outcome()
            if outcome and meta.source:
                names = [*outcome.notes.outputs]
            else:
                names = [*meta.sets] if not outcome or outcome.result else []
            if name in names:
                return folder
    return None


# What it ran


def _account(table: NameTable, target: Job | JobGroup, lead: str, name: str = "") -> str:
    """Tell of a job or a sweep. `name` is a variable that has its value."""
    folders = [job.folder for job in handles_of(target)]
    first, traced = folders[0], _trace(folders[:_MOST_ITEMS])
    sections = {
        "Code": provenance.source_of(first).strip("\n").splitlines(),
        "Inputs": _inputs(folders),
        "Files read": first_lines(provenance.files_among(traced.read, traced), _MOST_LISTED),
        "Files written": first_lines(provenance.files_among(traced.written, traced), _MOST_LISTED),
    }
    comparison = _Comparison(table, target, folders)
    sections["Changed since"] = first_lines(comparison.changes(traced, name), _MOST_LISTED)
    sections["Not compared"] = comparison.unknown
    lines = [lead, _when(target, folders)]
    for heading, each in sections.items():
        lines += [f"{heading}:", textwrap.indent("\n".join(each), "    ")] if each else []
    if not sections["Changed since"]:
        lines.append(f"Nothing {'else ' * bool(comparison.unknown)}that it used has changed since.")
    return "\n".join(lines)


def _trace(folders: Sequence[JobFolder]) -> traces.Trace:
    return traces.joined(filter(None, (traces.of(each, each.scan().attempts or 1) for each in folders)))


def _when(target: Job | JobGroup, folders: Sequence[JobFolder]) -> str:
    record, outcome = folders[0].record, folders[0].outcome()
    where = record.backend + (f" at {record.replica.host}" if record.replica.host else "")
    where = f"the resident {record.options['on']!r}" if record.options.get("on") else where
    said = (
        f"It was submitted to {where} on {time.strftime('%Y-%m-%d at %H:%M', time.localtime(record.created))}"
    )
    said += f", at commit {record.meta.git_commit[:10]}" if record.meta.git_commit else ""
    if isinstance(target, JobGroup):
        said += f". Its items: {', '.join(f'{count} {state}' for state, count in target.counts().items())}."
    elif outcome and (cached := record.cached_from or outcome.notes.cached_from):
        said += f", and took the result of job {cached} from the cache."
    elif outcome and outcome.started:
        said += f", and ran for {format_duration(outcome.ended - outcome.started)}: {outcome.state}."
    else:
        said += f", and is {target.state}."
    return said + " Clean-up has dropped its values." * folders[0].dropped


def _inputs(folders: Sequence[JobFolder]) -> list[str]:
    record, outcome = folders[0].record, folders[0].outcome()
    makers, lines = provenance.makers_of(record, outcome), []
    for name, described in provenance.inputs_of(record, outcome).items():
        shown = in_words(described)
        if folders[1:] and (name in record.meta.swept or not job_kinds.of(record).has_variables):
            values = (in_words(each.record.meta.inputs.get(name)) for each in folders)
            shown = f"each of {first_few(list(dict.fromkeys(values)), 6)}"
        lines.append(f"{name} = {shown}" + (f", from {_title(makers[name])}" if name in makers else ""))
    return lines


def _title(job_id: str) -> str:
    try:
        return title_of(lookup.find(job_id))
    except NbexecError:
        return f"job {job_id}"


# What has changed since


class _Comparison:
    """Compares a job with the kernel, the notebook's file and the disk. `unknown` lists what it could not."""

    def __init__(self, table: NameTable, target: Job | JobGroup, folders: Sequence[JobFolder]) -> None:
        self._table, self._id, self._folders = table, target.id, folders
        self._first, self._record, self._outcome = folders[0], folders[0].record, folders[0].outcome()
        self._secrets = secrets.here()
        self.unknown: list[str] = []

    def changes(self, trace: traces.Trace, name: str) -> list[str]:
        of_cell = job_kinds.of(self._record).has_variables
        found = [*self._value(name), *self._code(), *self._inputs()] if of_cell else []
        return list(dict.fromkeys([*found, *self._modules(trace), *self._surroundings(trace)]))

    def _described(self, name: str) -> Any:
        return self._secrets.in_descriptions({name: describe(self._table.namespace[name])}).popitem()[1]

    def _value(self, name: str) -> Iterator[str]:
        """Yield the later changes to the variable itself, as far as the notebook's journal has them."""
        entries = reversed(Journal(self._first.store, this_notebook()).entries() if name else ())
        later: list[str] = []
        for entry in entries:
            if self._id in (entry.job, entry.sweep):
                yield from later
                return
            if name in entry.changes and not entry.job and entry.changed_by not in (self._id, self._first.id):
                by = _title(entry.changed_by) if entry.changed_by else "a plain cell"
                later.append(f"`{name}` itself may have been changed in place, by {by}")

    def _code(self) -> Iterator[str]:
        meta, source = self._record.meta, provenance.source_of(self._first)
        for cell in saved_cells(this_notebook().path) if meta.cell and source else ():
            if cell.id == meta.cell:
                text = cell.source.lstrip()
                body = self._secrets.in_code(text.partition("\n")[2] if text.startswith("%%submit") else text)
                if ipython_syntax.essence(body) != ipython_syntax.essence(source):
                    yield "its cell has other code in the saved notebook"
        if meta.git_commit and (now := git.commit_of(history.home_of(self._first))) not in (
            "",
            meta.git_commit,
        ):
            yield f"the git commit is {now[:10]} now"

    def _inputs(self) -> Iterator[str]:
        table, record = self._table, self._record
        makers, own = (
            provenance.makers_of(record, self._outcome),
            self._outcome and self._outcome.notes.outputs,
        )
        if not record.meta.source:
            self.unknown.append("its inputs, since the nbexec that submitted it did not record them")
        alike, absent = {}, []
        for name, then in provenance.inputs_of(record, self._outcome).items():
            state = table.state(name)
            maker = state.submission.id if isinstance(state, Pending) else table.makers.of(name)
            is_pending = isinstance(then, dict) and not then.get("type")
            if name in record.meta.swept or maker == self._id:
                continue
            if maker and maker != makers.get(name) and (isinstance(state, Pending) or is_pending):
                yield f"`{name}` is to be set again, by {_title(maker)}"
            elif name not in table.namespace or is_pending or isinstance(state, Pending):
                if maker and maker != makers.get(name):
                    yield f"`{name}` has been made again, by {_title(maker)}"
                elif not maker:
                    absent.append(name)
            elif _gist(now := self._described(name)) != _gist(then):
                yield f"`{name}` was {in_words(then)}, and is {in_words(now)} now"
            elif isinstance(then, dict) and "text" not in then and name not in (own or ()):
                alike[name] = maker
        if absent:
            self.unknown.append(f"{quoted(absent)}, which this kernel does not have")
        yield from self._in_full(alike, makers)

    def _in_full(self, alike: dict[str, str], makers: dict[str, str]) -> Iterator[str]:
        """Compare the inputs that have the same descriptions. `alike` has the job that made each, now."""
        stored, uncompared = self._stored_inputs() if alike else {}, []
        for name, maker in alike.items():
            is_same = _is_same(stored, self._table.namespace, name) if name in stored else None
            if is_same is False:
                yield f"`{name}` has another value" + (f", from {_title(maker)}" if maker else "")
            elif is_same is None and maker != makers.get(name, ""):
                yield f"`{name}` has been set again, by {_title(maker) if maker else 'a plain cell'}"
            elif is_same is None:
                uncompared.append(name)
        if uncompared:
            self.unknown.append(
                f"the content of {quoted(uncompared)}, since no copy can be loaded from the store"
            )

    def _stored_inputs(self) -> dict[str, Any]:
        """Load what the job started from, apart from the notebook. Nothing is downloaded for this."""
        store, namespace = self._first.store, {"__name__": "__main__", "__builtins__": builtins}
        with contextlib.suppress(*FAULTS):
            sent = dataclasses.replace(read_input(self._first)[0], only_deleted=())
            if not (sent.update or any(left.values_of(store.folder(each)) for each in self._record.needs)):
                job = JobNamespace(store, sent, namespace, namespace, classes=ClassRegistry())
                return job.apply_upstream(self._first.waived()).values
        return {}

    def _modules(self, trace: traces.Trace) -> Iterator[str]:
        """Yield the edits to the user's modules that went behind `host`. A job here reads them as files."""
        home, submitted = history.home_of(self._first), self._record.created * 1e9
        for _, file, version in trace.modules.values() if self._record.replica.host else ():
            if not version and (now := file_versions.look(file)) and now.mtime > submitted:
                yield f"{traces.relative(file, home)} has changed"

    def _surroundings(self, trace: traces.Trace) -> Iterator[str]:
        record, host = self._record, self._record.replica.host
        variables = proofs.variables_for(Options(host=host))
        proof = proofs.of(self._first.store, history.home_of(self._first), variables)
        for folder in self._folders[:_MOST_ITEMS]:
            yield from itertools.islice(proof.differences(folder), 1000)
        if rest := self._folders[_MOST_ITEMS:]:
            self.unknown.append(f"the files of its last {len(rest):,} items")
        if self._first.dropped and trace.variables:
            self.unknown.append("the variables of the environment, which clean-up has dropped")
        if host and (record.cwd or any(map(os.path.isabs, trace.read)) or trace.modules):
            yield from self._there(host)

    def _there(self, host: str) -> Iterator[str]:
        """Yield the first change on a job's own machine, to its libraries or its files outside the folder."""
        trace, why = None, ""
        with contextlib.suppress(NbexecError, OSError):
            if not self._first.dropped:
                trace, why = downloads.link_to(self._first).ask_of_reuse(self._first, Purpose.REJOIN)
        if not trace:
            self.unknown.append(f"the libraries on {host}, and the files that are only there")
        elif why:
            yield f"on {host}, {why}"


def _gist(described: Any) -> Any:
    """Return what equal values share of their descriptions. Their sizes may differ."""
    if not isinstance(described, dict):
        return type(described), described
    return described["type"], described.get("text"), described.get("scalars")


def _is_same(stored: dict[str, Any], namespace: dict[str, Any], name: str) -> bool | None:
    """Compare a job's input with the kernel's variable. Return None if that cannot be done."""
    try:
        then = Fingerprint(stored, {}).add(stored[name]).digest()
        if then == Fingerprint(namespace, {}).add(namespace[name]).digest():
            return True
        # The job's has been pickled, which may itself change what an object is made of.
        return then == Fingerprint(namespace, {}).add(copy_of(namespace[name])).digest()
    except FAULTS:
        return None
