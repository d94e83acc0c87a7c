"""Tells what it can of a cell before it runs: `--dry-run`, the card's notes, and what imports bind."""

from __future__ import annotations

import collections
import sys
import types
from typing import Any

from nbexec.cells import caveats
from nbexec.cells.analysis import syntax
from nbexec.cells.kernel.planning import Plan
from nbexec.cells.kernel.submissions import Submission
from nbexec.cells.outputs import detached_attributes
from nbexec.configuration.options import Options
from nbexec.job_context.state import hidden
from nbexec.job_context.tracking.differences import Difference
from nbexec.job_context.tracking.tracker import tracker
from nbexec.notebook import set_order
from nbexec.notebook.flags import Flags
from nbexec.notebook.session import Session
from nbexec.notebook.sweeps import Items
from nbexec.objects.reach import StandIn
from nbexec.serialization.buffers import Counter, MemoryBlobs
from nbexec.serialization.kinds import quoted, type_name
from nbexec.serialization.pickling import trial
from nbexec.system.units import format_size


def loaded_imports(submission: Submission) -> dict[str, Any]:
    imports = {} if submission.sweep else syntax.of_cell(submission.source).imports
    found, out = {}, submission.limits.out
    for name, (module, attribute, top) in imports.items():
        if module not in sys.modules or (out is not None and name not in out):
            continue
        if attribute is None:
            found[name] = sys.modules[module.partition(".")[0] if top else module]
        elif attribute in (members := getattr(sys.modules[module], "__dict__", {})):
            found[name] = members[attribute]
    return found


def notes(plan: Plan) -> list[str]:
    lines = [f"`{name}` was not sent: {why}." for name, why in plan.left_out.items() if name in plan.reads]
    if plan.usage.invisible:
        lines.append(
            f"Names reached through {min(plan.usage.invisible)} are not seen, so they may be neither sent "
            "nor waited for. Name those that it reads with -i, and those that it sets with -o."
        )
    lines += [hidden.warning(call, "it stays in the job") for call in sorted(plan.cell.outside.hidden)]
    source, inputs = plan.cell.source, plan.cell.inputs
    lines += set_order.of_inputs(source, inputs)
    if plan.usage.mutated & inputs.keys():
        lines += detached_attributes(inputs, inputs)
    functions = (each for each in inputs.values() if type(each) is types.FunctionType)
    own = (each for each in functions if each.__module__ == "__main__")
    named = (call.name for each in own for call in syntax.of_function(each).calls)
    calls = {*plan.usage.called, *filter(None, named)}
    return lines + caveats.of_inputs(inputs, calls)


def show(
    session: Session, source: str, flags: Flags, options: Options, items: Items, rerun: str | None
) -> None:
    namespace, nowhere = session.table.namespace, MemoryBlobs([])
    items.pack(nowhere)
    plan = Plan(session.table, source, flags.limits, rerun, items.needed)
    told = tracker.sent.refused.copy(), tracker.sent.hidden_calls.copy()
    plan.snapshot(nowhere, with_modules=True)
    tracker.sent.refused, tracker.sent.hidden_calls = told  # the real submit is to warn too
    what = f"a sweep of {len(items)} jobs" if plan.cell.sweep else "one job"
    where = f"the resident {options.on!r}" if options.on else options.backend
    lines = [f"Dry run: nothing was submitted. This would be {what} on {where}."]
    for holder, names, _ in plan.elsewhere:
        if names:
            is_home = holder.name == options.on if not holder.is_part else not options.on
            how = "left" if holder.is_part else "held"
            lines.append(f"Would {'use' if is_home else 'fetch'} {quoted(names)}, {how} by {holder.title}.")
    lines.append("Would send, unless it is there already:" if options.on else "Would send:")
    inputs = sorted(each for each in plan.cell.inputs.items() if type(each[1]) is not StandIn)
    rows = [(name, type_name(value), _size(value, namespace)) for name, value in inputs]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines += [f"  {name:{widths[0]}}  {kind:{widths[1]}}  {size:>{widths[2]}}" for name, kind, size in rows]
    lines += [] if rows else ["  nothing"]
    lines += _changes("Would send these changes to modules:", plan.state.changes)
    lines += _changes("Would leave these here, since each process makes its own:", plan.state.kept)
    lines += [f"Would wait for {block.submission.title}, for {block.name}" for block in plan.blocks]
    claims = plan.cell.claims(namespace)
    guesses = claims.guesses | claims.provisional
    used = {*claims.holders.values(), *plan.reads}
    claimed = {
        "may set or delete": claims.names - loaded_imports(plan.cell).keys(),
        "writes to": set(claims.holders.values()) - guesses,
        "uses, and so may change (--readonly takes these off)": guesses & used,
    }
    claim_lines = [f"  {', '.join(sorted(names))}: the cell {how}" for how, names in claimed.items() if names]
    print(
        "\n".join(
            [*lines, "Would claim:", *(claim_lines or ["  nothing"]), *notes(plan), *plan.state.warnings]
        )
    )


def _changes(heading: str, changes: list[Difference]) -> list[str]:
    """List changes to modules, with all the items of one container on one line."""
    names = (str(each if type(each.step) is str else each._replace(step=None)) for each in changes)
    counts = collections.Counter(names)
    lines = [f"  {name}" + f" ({count} items)" * (count > 1) for name, count in sorted(counts.items())]
    return [heading, *lines] if lines else []


def _size(value: Any, namespace: dict[str, Any]) -> str:
    counter = Counter()
    return format_size(trial(value, namespace, counter)[1] + counter.size)
