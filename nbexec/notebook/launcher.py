"""`nbexec.launcher` makes a form that submits a function."""

from __future__ import annotations

import enum
import inspect
import keyword
import math
import sys
import weakref
from collections.abc import Callable, Mapping
from html import escape
from typing import Any

import ipywidgets

from nbexec.client.executor import Executor
from nbexec.configuration import config
from nbexec.configuration.options import Options
from nbexec.errors import NbexecError, OptionError, suggest
from nbexec.notebook import extension, present
from nbexec.notebook.widgets import clicks, frontend, markup, parts
from nbexec.notebook.widgets.card import AllCards, Card, explain
from nbexec.pilot.pilot import backend_names
from nbexec.store import steps

_RESOURCES = {"cpus": "CPUs", "mem": "Memory", "gpus": "GPUs", "time": "Time"}
_CHANGED = "Nothing was submitted: the form has changed since it was drawn. Check it, and click again."
_BLANKS = {"int": 0, "float": 0.0, "str": "", "bool": False}

_forms: weakref.WeakSet[_Form] = weakref.WeakSet()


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
    _forms.add(form := _Form(fn, into, controls))
    if (shell := frontend.shell()) and _after_cell not in shell.events.callbacks["post_run_cell"]:
        shell.events.register("post_run_cell", _after_cell)
    return form.widget


def _after_cell(_result: Any = None) -> None:
    for form in list(_forms):
        form.catch_up()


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
    """A form submits what it shows. It follows its function and the defaults, as cells change them."""

    def __init__(self, fn: Callable[..., Any], into: str | None, controls: dict[str, Any]) -> None:
        self._latest, self._into, self._controls = _latest(fn), into, controls
        self._arguments: dict[str, Any] = {}
        self._first_values: dict[str, Any] = {}
        self._edits = 0
        self._fields = parts.box([], "line")
        self._take(fn)
        self._default = config.resolve({}).backend
        self._backend = parts.choice("Backend", list(dict.fromkeys([self._default, *backend_names()])))
        self._resources = {key: parts.text(label, hint="") for key, label in _RESOURCES.items()}
        self._others, self._problem = parts.html(), parts.html()
        self._show_defaults(self._defaults())
        self._backend.observe(self._on_backend, "value")
        for field in (self._backend, *self._resources.values()):
            field.observe(self._on_edit, "value")
        self._cards = parts.box([], "column")
        target = markup.muted("result goes to ") + markup.code(into) if into else ""
        title = parts.html(markup.block(markup.row([f"<b>{escape(_name(fn))}</b>", target])))
        self._line = parts.box([], "line")
        self._renew_button()
        children = [title, self._fields, self._line, self._others, self._problem, self._cards]
        self.widget = parts.box(children, "card", "nbexec-launcher")

    def _renew_button(self) -> None:
        """Make a new Submit, which tells a click on the form as it is now from one that was under way."""

        def click() -> None:
            is_sound = self.catch_up()
            if is_sound and button is self._line.children[-1]:
                self._submit()
            elif is_sound:
                self._say(_CHANGED)

        action, tip = clicks.once(click, lambda: self._edits), f"Run {_name(self._fn)} as a job"
        button = parts.button("Submit", tip, action, early=False, button_style="primary")
        self._line.children = (self._backend, *self._resources.values(), button)

    def _on_edit(self, _change: object) -> None:
        self._edits += 1

    def _on_backend(self, _change: object) -> None:
        try:
            self._show_defaults(self._defaults())
        except NbexecError as error:
            self._say(explain(error))

    def _say(self, problem: str) -> None:
        self._problem.value = problem and markup.block(markup.callout(escape(problem), "failed"))

    def _chosen(self) -> dict[str, str]:
        """Name the backend only if it is not the default, or a default profile would lose its options."""
        return {} if self._backend.value == self._default else {"backend": self._backend.value}

    def _defaults(self) -> Options:
        return config.resolve(self._chosen())

    def _show_defaults(self, defaults: Options) -> None:
        self._shown_defaults, given = defaults, defaults.for_record()
        limits = {key: steps.shown(given, key) for key in steps.LIMITS.values()}
        for key, field in self._resources.items():
            field.placeholder = str(limits.get(key) or given.get(key, "not set"))
        rest = {key: value for key, value in given.items() if key not in (*_RESOURCES, "steps")}
        others = [key if value is True else f"{key}={value!r}" for key, value in rest.items()]
        others += [key for key in ("env", "setup", "notify") if getattr(defaults, key)]  # may hold secrets
        words = f"also from your configuration: {' · '.join(others)}"
        self._others.value = markup.block(markup.muted(words)) if others else ""

    def catch_up(self) -> bool:
        """Show the present function and defaults. Return False, and say why, if those cannot be used."""
        if self._line.comm is None:  # it has been closed
            return False
        before = self._look()
        try:
            if self._latest() is not self._fn:
                self._take(self._latest())
            if (default := config.resolve({}).backend) != self._default:
                choice, self._default = self._chosen().get("backend", default), default
                self._backend.options = list(dict.fromkeys([*self._backend.options, default]))
                self._backend.value = choice
            if (defaults := self._defaults()) != self._shown_defaults:
                self._show_defaults(defaults)
        except Exception as error:
            self._say(explain(error))
            return False
        finally:
            if self._look() != before:
                self._renew_button()
        return True

    def _look(self) -> tuple[object, ...]:
        """Return all that the form shows and that the user has not typed."""
        return self._shown_defaults, [(name, id(each)) for name, each in self._arguments.items()]

    def _take(self, fn: Callable[..., Any]) -> None:
        """Make its controls. Those that the user has changed stay, and so do those that show the same."""
        arguments = _arguments(fn, self._controls)
        for name, control in arguments.items():
            old = self._arguments.get(name)
            is_edited = old is not None and _differs(_value(old), self._first_values[name])
            if is_edited or (type(old) is type(control) and not _differs(_value(old), _value(control))):
                arguments[name] = old
            else:
                self._first_values[name] = _value(control)
                control.observe(self._on_edit, "value")
        self._fn, self._arguments = fn, arguments
        self._fields.children = [
            each for each in arguments.values() if isinstance(each, ipywidgets.DOMWidget)
        ]

    def _submit(self) -> None:
        try:
            values = {name: _value(control) for name, control in self._arguments.items()}
            options = {key: text for key, field in self._resources.items() if (text := field.value.strip())}
            args, kwargs = self._bind(values)
            job = Executor(**options, **self._chosen()).submit(self._fn, *args, **kwargs)
        except Exception as error:
            self._say(explain(error))
            return
        self._say("")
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
