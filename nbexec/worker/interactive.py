"""A job has its own IPython shell. What a kernel would send to the front end becomes the job's events:

{"type": "display", "data", "metadata", "id", "update"}    also figures; the last value has "is_value"
{"type": "clear", "wait"}
{"type": "error", "traceback"}                             coloured text
"""

from __future__ import annotations

import asyncio
import atexit
import base64
import builtins
import contextlib
import functools
import os
import sys
import warnings
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

from IPython.core import interactiveshell
from IPython.core.async_helpers import get_asyncio_loop
from IPython.core.compilerop import CachingCompiler
from IPython.core.displayhook import DisplayHook
from IPython.core.displaypub import DisplayPublisher
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from nbexec.cells.analysis import syntax
from nbexec.job_context.tracking.tracker import tracker
from nbexec.libraries.matplotlib import use_job_backend
from nbexec.serialization import cell_sources
from nbexec.store.layout import RANK_VARIABLE
from nbexec.worker import stacks, tracebacks

# The job's widgets have no front end to talk to.
_WIDGET = "application/vnd.jupyter.widget-view+json"
_KERNEL_ONLY = ("nbexec", "autoreload", "storemagic")
_FIGURE_TYPES = {"png": "image/png", "jpeg": "image/jpeg", "svg": "image/svg+xml", "pdf": "application/pdf"}


class _Publisher(DisplayPublisher):
    def publish(  # type: ignore[override]
        self,
        data: Any,
        metadata: Any = None,
        *_: Any,
        transient: Any = None,
        update: bool = False,
        **more: Any,
    ) -> None:
        bundle = {
            mime: base64.b64encode(value).decode() if isinstance(value, bytes) else value
            for mime, value in data.items()
            if mime != _WIDGET
        }
        name = (transient or {}).get("display_id")
        event = {"type": "display", "data": bundle, "metadata": metadata or {}, "id": name, "update": update}
        if more.get("is_value"):
            event["is_value"] = True
        self.shell.emit(event)  # type: ignore[union-attr]

    def clear_output(self, wait: bool = False) -> None:
        self.shell.emit({"type": "clear", "wait": bool(wait)})  # type: ignore[union-attr]


class _LastValue(DisplayHook):
    """Shows the value, but keeps no `_` or `Out`, which would look like the cell's variables."""

    def __call__(self, result: Any = None) -> None:
        shell: Any = self.shell
        if result is not None and not self.semicolon_at_end_of_expression(shell.body):
            data, metadata = self.compute_format_data(result)
            if data:
                shell.display_pub.publish(data, metadata, is_value=True)


class _Compiler(CachingCompiler):
    next_name: str | None = None

    def get_code_name(self, raw_code: str, transformed_code: str, number: int) -> str:
        name, self.next_name = self.next_name, None
        return name or super().get_code_name(raw_code, transformed_code, number)

    def cache(self, transformed_code: str, number: int = 0, raw_code: str | None = None) -> str:
        """Keep the code without a number, since the job's own count of cells is not the notebook's."""
        name = super().cache(transformed_code, number, raw_code)
        del self._filename_map[name]
        return name

    def format_code_name(self, name: str) -> tuple[str, str] | None:
        cell = cell_sources.label(name)
        return ("Cell", cell) if cell else None


class JobShell(InteractiveShell):
    body = ""
    active = False
    exits: Sequence[tuple[str, int]] = ()  # the program and the code of each `!` line that failed
    _builtins: dict[str, Any]
    emit: Callable[[dict[str, Any]], None] = staticmethod(lambda event: None)

    @classmethod
    def dormant(cls) -> JobShell:
        """Make a shell that nothing else in the process can see yet."""
        config = Config()
        config.HistoryManager.enabled = False  # it would start a thread, and write to the user's history
        main, names, filters = sys.modules["__main__"], dict(vars(builtins)), list(warnings.filters)
        shell = cls(
            config=config,
            displayhook_class=_LastValue,
            display_pub_class=_Publisher,
            compiler_class=_Compiler,
        )
        atexit.unregister(shell.atexit_operations)
        sys.modules["__main__"] = main
        warnings.filters[:] = filters  # type: ignore[index]
        shell._builtins = {name: vars(builtins).pop(name) for name in vars(builtins).keys() - names.keys()}
        for kind, mime in _FIGURE_TYPES.items():
            formatter = shell.display_formatter.formatters[mime]  # type: ignore[union-attr]
            formatter.for_type_by_name("matplotlib.figure", "Figure", _figure_printer(kind))
        return shell

    def rehearse(self) -> None:
        """Run through the code that every cell needs, so that forks find it loaded."""
        self.run_body("[n for n in (1, 2)]\n", None)

    def activate(self, emit: Callable[[dict[str, Any]], None], *, as_main: bool) -> None:
        if as_main:
            sys.modules["__main__"] = self.user_module
        if self.active:
            return
        self.active, self.emit = True, emit
        if RANK_VARIABLE in os.environ:
            vars(sys).pop("ps1", None)  # by this, Lightning would take the job for a notebook, and refuse DDP
        InteractiveShell._instance = JobShell._instance = self  # type: ignore[assignment]
        vars(builtins).update(self._builtins, get_ipython=self.get_ipython)
        self.loop_runner = _run_awaiting
        interactiveshell.system = functools.partial(self._noting_exit, interactiveshell.system)

    def _noting_exit(self, system: Callable[[str], Any], command: str) -> Any:
        if code := system(command):
            # Only the program is named, since the rest may be a secret.
            program = next((word for word in command.split() if "=" not in word), "")
            self.exits = [*self.exits[-4:], (program + " …" * (command.strip() != program), code)]
        return code

    def transform_cell(self, raw_cell: str) -> str:
        """Give the body's lines the numbers that they have in the notebook, below the magic's line."""
        code = super().transform_cell(raw_cell)
        if raw_cell is not self.body:
            return code
        return "\n" * (1 + raw_cell[: len(raw_cell) - len(raw_cell.lstrip())].count("\n")) + code

    def run_body(self, source: str, filename: str | None) -> BaseException | None:
        """Run a cell, and give back what it raised. Its traceback has been shown."""
        self._follow_the_kernel(source)
        self.exits = ()
        self.body, self.compile.next_name = source, filename  # type: ignore[attr-defined]
        result = self.run_cell(source, store_history=False)
        if figures := sys.modules.get("nbexec.worker.figures"):
            figures.show_the_rest()
        return result.error_before_exec or result.error_in_exec

    def _follow_the_kernel(self, source: str) -> None:
        kernel = tracker.received.shell
        if kernel.get("interactivity", "last_expr") != "last_expr":
            self.ast_node_interactivity = kernel["interactivity"]
        if kernel.get("float_precision"):
            self.display_formatter.formatters["text/plain"].float_precision = kernel["float_precision"]  # type: ignore[union-attr]
        for name in syntax.in_job(source).magics.keys() - {"!"}:
            for extension in kernel.get("extensions", ()):
                known = self.find_magic(name) or self.find_magic(name, "cell")
                if known or name in self.magics_manager.lazy_magics:  # type: ignore[union-attr]
                    break
                if not any(word in extension for word in _KERNEL_ONLY):
                    with contextlib.suppress(Exception):  # the magic is then reported as unknown
                        self.extension_manager.load_extension(extension)  # type: ignore[union-attr]

    def showtraceback(self, exc_tuple: Any = None, *args: Any, **options: Any) -> None:
        error = (exc_tuple or sys.exc_info())[1]
        if error is None:
            return super().showtraceback(exc_tuple, *args, **options)
        tracebacks.tidy(error)
        if isinstance(error, SystemExit):
            warnings.filterwarnings("ignore", "To exit: use")
        if error.__traceback__ is None or isinstance(error, SyntaxError | SystemExit) or _grouped(error):
            return self._showtraceback(type(error), error, [tracebacks.describe(error)["traceback"]])
        return super().showtraceback((type(error), error, error.__traceback__), tb_offset=0)

    def _showtraceback(self, etype: Any, evalue: Any, stb: list[str]) -> None:
        self.emit({"type": "error", "traceback": "\n".join(stb).encode(errors="backslashreplace").decode()})

    def _tee(self, channel: str) -> Any:
        return contextlib.nullcontext()  # IPython 9 would keep every printed line in memory

    def init_completer(self) -> None:
        """Make no completer until an extension asks for it, since a job completes nothing."""

    def __getattr__(self, name: str) -> Any:
        if name != "Completer" or not self.active:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        super().init_completer()
        return self.Completer

    def init_virtualenv(self) -> None:
        """Do nothing. The job's interpreter is chosen, and $VIRTUAL_ENV must not add another's packages."""

    def ask_exit(self) -> None:
        raise SystemExit

    def enable_gui(self, gui: str | None = None) -> None:
        """Do nothing, since a job has no windows."""

    def enable_matplotlib(self, gui: str | None = None) -> tuple[str, str]:
        import matplotlib

        use_job_backend(matplotlib)
        return "inline", "inline"


def _run_awaiting(cell: Coroutine[Any, Any, Any]) -> Any:
    """Run a cell that awaits. An interrupt cancels it, as in a kernel, so that its `finally` blocks run."""
    loop, stacks.awaiting = get_asyncio_loop(), cell
    task = loop.create_task(cell)
    try:
        return loop.run_until_complete(task)
    except KeyboardInterrupt as interrupt:
        if not task.cancel():
            raise
        result = loop.run_until_complete(task)
        if isinstance(result.error_in_exec, asyncio.CancelledError):
            result.error_in_exec = interrupt.with_traceback(result.error_in_exec.__traceback__)
        return result


def _grouped(error: BaseException | None) -> bool:
    """Tell whether it involves an exception group, which IPython prints straight to stderr."""
    return error is not None and (hasattr(error, "subgroup") or _grouped(error.__context__))


def _figure_printer(kind: str) -> Callable[[Any], Any]:
    def printer(figure: Any) -> Any:
        from nbexec.worker import figures

        return figures.render(figure, kind)

    return printer
