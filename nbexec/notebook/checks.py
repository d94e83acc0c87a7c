"""What refuses a `%%submit` before anything is packed."""

from __future__ import annotations

import ast
import warnings

from nbexec import config
from nbexec.cells.analysis import ipython_syntax, syntax
from nbexec.errors import OptionError, SubmitError, suggest
from nbexec.notebook import present
from nbexec.notebook.flags import Flags
from nbexec.notebook.session import Session
from nbexec.options import Options


def check_syntax(source: str) -> None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the job shows them
            for statement in ipython_syntax.parse(source).body:
                tree = ast.Module([statement], [])
                compile(tree, "<cell>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
    except (SyntaxError, ValueError) as error:
        number, lines = getattr(error, "lineno", None) or 0, source.lstrip("\n").splitlines()
        shown = f"\n    {lines[number - 1].strip()}" if 0 < number <= len(lines) else ""
        raise SubmitError(
            f"{type(error).__name__} on line {number}: {getattr(error, 'msg', error)}{shown}\n"
            "Nothing was submitted."
        ) from None


def will_wait(flags: Flags, options: Options) -> bool:
    wait = config.wait_default() if flags.wait is None else flags.wait
    wait = present.is_headless() if wait is None else wait
    if wait and options.hold and not flags.dry_run:
        why = "Leave one out" if flags.wait else "Waiting is the default here, so add --no-wait"
        raise OptionError(f"--hold and --wait together would wait for ever. {why}.")
    return wait


def check_names(session: Session, flags: Flags, source: str) -> None:
    table, usage = session.table, syntax.of_cell(source)
    known = {*table.namespace, *table.all_claims.names, *flags.each}
    for flag, names in (("--in", flags.limits.also), ("--readonly", flags.limits.readonly)):
        for name in set(names) - known:
            raise OptionError(f"{flag} names `{name}`, which is not defined.{suggest(name, known)}")
    for name in set(flags.limits.out or ()) - known - usage.writes:
        # A function or `exec` may set it out of sight, but a near miss is a typo.
        if (
            not usage.invisible
            and not usage.stars
            and name not in source
            and not _set_by_functions(session, name)
        ):
            raise OptionError(
                f"--out names `{name}`, which the cell never sets.{suggest(name, usage.writes)}"
            )


def _set_by_functions(session: Session, name: str) -> bool:
    table = session.table
    pending = (syntax.of_definitions(entry.source).writes for entry in table.pending)
    return name in table.reach().add_names(table.namespace).writes.union(*pending)
