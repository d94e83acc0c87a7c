"""`nbexec.launcher` makes a form that submits a function."""

from __future__ import annotations

import enum
import inspect
import keyword
import math
import sys
from collections.abc import Callable, Mapping
from html import escape
from typing import Any

import ipywidgets

from nbexec.client.executor import Executor
from nbexec.configuration import config
from nbexec.errors import OptionError, suggest
from nbexec.notebook import extension, present
from nbexec.notebook.widgets import frontend, markup, parts
from nbexec.notebook.widgets.card import AllCards, Card, explain
from nbexec.pilot.pilot import backend_names

_RESOURCES = {"cpus": ("CPUs", "1"), "mem": ("Memory", "4G"), "gpus": ("GPUs", "0"), "time": ("Time", "2h")}
_BLANKS = {"int": 0, "float": 0.0, "str": "", "bool": False}


def launcher(fn: Callable[..., Any], into: str | None = None, **controls: Any) -> Any:
    """Return a form that submits `fn`, with controls for its arguments as in `ipywidgets.interact`.

    Each click on Submit adds a card. `into` names the variable that gets the latest click's result.
    """
    if not callable(fn):
        raise OptionError(f"launcher takes a function, not {fn!r:.60}. Write launcher(train), with no call.")
    is_name = isinstance(into, str) and into.isidentifier() and not keyword.iskeyword(into)
    if into is not None and not is_name:
        raise OptionError(
            f"Bad value for 'into': {into!r:.60} is not a variable's name. Write into='result'."
        )
    present.install(frontend.shell())
    return _Form(fn, into, controls).widget


def _parameters(fn: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(fn).parameters
    except ValueError:
        return inspect.signature(lambda **_: None).parameters


def _arguments(fn: Callable[..., Any], controls: dict[str, Any]) -> dict[str, Any]:
    parameters = _parameters(fn)
    named = {n: p for n, p in parameters.items() if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
    for name in controls:
        if name not in named and not any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
            raise OptionError(f"{_name(fn)} has no argument {name!r}.{suggest(name, named)}")
    made = {}
    for name in dict.fromkeys([*named, *controls]):
        default = named[name].default if name in named else inspect.Parameter.empty
        if name in controls:
            control = _control(controls[name], default)
        elif default is inspect.Parameter.empty:
            annotation = named[name].annotation
            control = _field(_BLANKS.get(getattr(annotation, "__name__", annotation)))
        else:
            control = _field(default)
        if control is None and (name in controls or default is inspect.Parameter.empty):
            raise OptionError(
                f"No control fits the argument {name!r} of {_name(fn)}. Give a range as {name}=(0, 10), "
                f"choices as {name}=['a', 'b'], a widget, or a value as {name}=ipywidgets.fixed(value)."
            )
        if control is not None:
            control.description = control.description or name
            made[name] = control
    return made


def _field(value: Any) -> Any:
    """Make the control for a parameter. A number alone tells no range, so it gets a box to type in."""
    kinds = {
        bool: ipywidgets.Checkbox,
        int: ipywidgets.IntText,
        float: ipywidgets.FloatText,
        str: ipywidgets.Text,
    }
    # A browser has no infinity, and rounds large integers. Such an argument keeps its default.
    if isinstance(value, int | float) and not abs(value) < 2**53:
        return None
    return next(
        (
            make(value=value)
            for kind, make in kinds.items()
            if isinstance(value, kind) and not isinstance(value, enum.Enum)
        ),
        None,
    )


def _control(hint: Any, default: Any) -> Any:
    if type(hint) in (int, float):
        return _field(hint)
    try:
        control = ipywidgets.interactive.widget_from_abbrev(hint, default)
    except (TypeError, ValueError):
        return None
    return _on_its_grid(control, hint) if isinstance(hint, tuple) and hasattr(control, "step") else control


def _on_its_grid(slider: Any, hint: tuple[Any, ...]) -> Any:
    """Return a control that keeps its value.

    A browser moves a slider to the nearest step. Where that would change its value, a box stands in.
    """
    is_float = isinstance(slider, ipywidgets.FloatSlider)
    if is_float and len(hint) == 2 and 0 < slider.max - slider.min < math.inf:
        exponent = math.floor(math.log10((slider.max - slider.min) / 100))
        slider.step, slider.readout_format = 10.0**exponent, f".{max(-exponent, 0)}f"
    steps = (slider.value - slider.min) / slider.step
    if math.isclose(steps, round(steps), abs_tol=1e-9) and slider.step >= 1e-6:
        return slider
    box = ipywidgets.BoundedFloatText if is_float else ipywidgets.BoundedIntText
    return box(value=slider.value, min=slider.min, max=slider.max)


def _value(control: Any) -> Any:
    """Read a control. A browser adds up a slider's steps, so 0.0123 comes back as 0.012300000000000002."""
    value = control.get_interact_value()
    return float(f"{value:.14g}") if isinstance(control, ipywidgets.FloatSlider) else value


def _latest(fn: Callable[..., Any]) -> Callable[[], Callable[..., Any]]:
    """Return a way to get the function that its name stands for by then, as a call in a cell would."""
    home, name = getattr(sys.modules.get(getattr(fn, "__module__", "")), "__dict__", {}), _name(fn)
    return (lambda: home.get(name, fn)) if home.get(name) is fn else lambda: fn


def _differs(one: Any, other: Any) -> bool:
    return one != other if type(one) in (int, float, str) else one is not other


def _name(fn: Callable[..., Any]) -> str:
    return getattr(fn, "__name__", type(fn).__name__)


class _Form:
    def __init__(self, fn: Callable[..., Any], into: str | None, controls: dict[str, Any]) -> None:
        self._latest, self._into, self._controls = _latest(fn), into, controls
        self._arguments: dict[str, Any] = {}
        self._first_values: dict[str, Any] = {}
        self._fields = parts.box([], "line")
        self._take(fn)
        self._default = config.resolve({}).backend
        self._backend = parts.choice("Backend", list(dict.fromkeys([self._default, *backend_names()])))
        self._resources = {key: parts.text(label, hint=hint) for key, (label, hint) in _RESOURCES.items()}
        self._problem = parts.html()
        self._cards = parts.box([], "column")
        target = markup.muted("result goes to ") + markup.code(into) if into else ""
        title = parts.html(markup.block(markup.row([f"<b>{escape(_name(fn))}</b>", target])))
        submit = parts.button("Submit", f"Run {_name(fn)} as a job", self._submit, button_style="primary")
        options = parts.box([self._backend, *self._resources.values(), submit], "line")
        children = [title, self._fields, options, self._problem, self._cards]
        self.widget = parts.box(children, "card", "nbexec-launcher")

    def _take(self, fn: Callable[..., Any]) -> None:
        """Make its controls. Those that the user has changed for an earlier definition stay."""
        arguments = _arguments(fn, self._controls)
        for name, control in arguments.items():
            old = self._arguments.get(name)
            if old is not None and _differs(_value(old), self._first_values[name]):
                arguments[name] = old
            else:
                self._first_values[name] = _value(control)
        self._fn, self._arguments = fn, arguments
        self._fields.children = [
            each for each in arguments.values() if isinstance(each, ipywidgets.DOMWidget)
        ]

    def _submit(self) -> None:
        try:
            if self._latest() is not self._fn:
                self._take(self._latest())
            values = {name: _value(control) for name, control in self._arguments.items()}
            options = {key: text for key, field in self._resources.items() if (text := field.value.strip())}
            if self._backend.value != self._default:  # else a default profile would lose its other options
                options["backend"] = self._backend.value
            args, kwargs = self._bind(values)
            job = Executor(**options).submit(self._fn, *args, **kwargs)
        except Exception as error:
            self._problem.value = markup.block(markup.callout(escape(explain(error)), "failed"))
            return
        self._problem.value = ""
        call = ", ".join(f"{name}={value!r:.40}" for name, value in values.items())
        card = Card(job, [call] if call else [])
        AllCards.in_cells[job.id] = card
        card.lasting_notes = len(card.notes)
        card.on_resubmit = lambda new_job: self._deliver(new_job, card)
        self._cards.children = (card.widget(), *self._cards.children)
        self._deliver(job, card)

    def _bind(self, values: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        parameters = _parameters(self._fn).values()
        positional = {p.name: p.default for p in parameters if p.kind is p.POSITIONAL_ONLY}
        args = [values.get(name, default) for name, default in positional.items()]
        return args, {name: value for name, value in values.items() if name not in positional}

    def _deliver(self, job: Any, card: Card) -> None:
        if self._into and frontend.shell():
            extension.claim_result(job, self._into, card)
