"""Carries the settings that libraries hide, to a job and back. Each is set once its library is imported."""

from __future__ import annotations

import contextlib
import functools
import pickle
import sys
from collections.abc import Callable, Container, Iterator
from typing import Any

from nbexec.job_context.standard_settings import STANDARD, Setting, Values
from nbexec.job_context.tracking.tracker import tracker, when_imported
from nbexec.objects.clock import Clock, equal
from nbexec.serialization import owned
from nbexec.serialization.adapters import LIBRARIES, library_file
from nbexec.serialization.pickling import plain_dumps


def for_each_key(write: Callable[[Any, str, Any], object]) -> Callable[[Any, Values], None]:
    def write_all(module: Any, values: Values) -> None:
        for key, value in values.items():
            with contextlib.suppress(KeyError, TypeError):  # another version lacks the key
                write(module, key, value)

    return write_all


def package_of(name: str) -> str:
    return STANDARD[name][0] if name in STANDARD else name


def _find(name: str) -> Setting | None:
    return STANDARD[name][1] if name in STANDARD else getattr(library_file(name), "SETTING", None)


def read(name: str) -> Values | None:
    module, setting = sys.modules.get(package_of(name)), _find(name)
    if module is None or not setting or owned.is_users(package_of(name)):
        return None
    try:
        return {
            key: value[:] if type(value) is list else value for key, value in setting.read(module).items()
        }
    except (AttributeError, TypeError, OSError):  # half imported, or another module of that name
        return None


def _libraries(within: Container[str] | None) -> list[str]:
    if within is None:
        return LIBRARIES
    return [
        n for n in LIBRARIES if n in within or (n in sys.stdlib_module_names and owned.STANDARD in within)
    ]


def capture(within: Container[str] | None) -> tuple[dict[str, bytes], list[str], dict[str, Any]]:
    """Return the loaded libraries' settings, warnings for those that cannot go, and a part of cache keys."""
    packed, problems, bearing = {}, [], {}
    last = tracker.sent.settings  # each one's values, pickle, problem and bearing on values
    for name in (*(name for name, (_, each) in STANDARD.items() if each.goes_out), *_libraries(within)):
        if (values := read(name)) is None:
            if name in tracker.received.unwritten:
                packed[name] = plain_dumps(tracker.received.unwritten[name])
            continue
        if name not in last or not equal(last[name][0], values):
            last[name] = values, *_pack(name, values)
        _, packed[name], problem, bearing[name] = last[name]
        if problem:
            problems.append(problem)
    return {k: v for k, v in packed.items() if v}, problems, {k: v for k, v in bearing.items() if v}


def _pack(name: str, values: Values) -> tuple[bytes, str, Values]:
    setting = _find(name)
    assert setting
    defaults, ever = (
        setting.defaults(sys.modules[package_of(name)]),
        tracker.sent.ever_set.setdefault(name, set()),
    )
    changed = {key: value for key, value in values.items() if not equal(defaults.get(key, ever), value)}
    ever.update(changed)
    bearing = {key: value for key, value in changed.items() if setting.bears_on_values(key)}
    try:
        sent = {key: value for key, value in values.items() if key in ever}
        return plain_dumps(sent) if sent else b"", "", bearing
    except Exception as error:
        return (
            b"",
            f"The {name} settings did not reach the job: {error}. Set them under %%everywhere.",
            bearing,
        )


def apply(packed: dict[str, bytes]) -> None:
    for name, data in packed.items():
        module, hook = package_of(name), functools.partial(_write, name, data)
        if module not in sys.modules:
            tracker.received.setting_hooks.append((module, hook))
        when_imported(module, hook)


def prepare_libraries() -> None:
    for name in LIBRARIES:
        when_imported(name, functools.partial(_prepare, name))


def _prepare(name: str, module: Any) -> None:
    with contextlib.suppress(AttributeError):  # it needs nothing, or is another module of that name
        library_file(name).in_job(module)


def _write(name: str, data: bytes, module: Any) -> None:
    try:
        if setting := _find(name):
            setting.write(module, pickle.loads(data))
    except Exception as error:
        print(f"nbexec: the kernel's {name} settings do not apply here: {error}", file=sys.stderr)


class SettingsWatch:
    """Finds the settings that change from now on: in a job as its cell runs, in a resident all its life."""

    def __init__(self, within: Container[str] | None) -> None:
        self.before: dict[str, Values | None] = {}
        names = (*(name for name, (_, each) in STANDARD.items() if each.comes_back), *_libraries(within))
        self._hooks = [(package_of(name), functools.partial(self._note, name)) for name in names]
        for module, hook in self._hooks:
            when_imported(module, hook)

    def close(self) -> None:
        for module, hook in self._hooks:
            tracker.hook.cancel(module, hook)

    def _note(self, name: str, _module: Any) -> None:
        self.before[name] = read(name)

    def changes(self) -> Iterator[tuple[str, str, Any, Any]]:
        """Yield each setting's name and key, with its values before and after."""
        for name, before in list(self.before.items()):
            if before is not None and (after := read(name)) is not None:
                keys = (key for key in {**before, **after} if not equal(before.get(key), after.get(key)))
                yield from ((name, key, before.get(key), after.get(key)) for key in keys)

    def undo(self, spared: Container[str]) -> None:
        """Put each setting back as it was when the watch began, or when its library was imported."""
        while tracker.received.setting_hooks:
            tracker.hook.cancel(*tracker.received.setting_hooks.pop())
        for name, key, before, _ in list(self.changes()):
            if name not in spared and (setting := _find(name)):
                with contextlib.suppress(Exception):  # the key was added later, and has no earlier value
                    setting.write(sys.modules[package_of(name)], {key: before})


def bears_on_values(name: str, key: str) -> bool:
    return bool((setting := _find(name)) and setting.bears_on_values(key))


def apply_change(name: str, key: str, data: bytes, clock: Clock, time: int) -> None:
    """Make a job's change here, unless something else was set after that job's submit at `time`."""
    (before, after), setting, label = pickle.loads(data), _find(name), f"<{name} {key}>"
    tracker.sent.ever_set.setdefault(name, set()).add(key)  # so that a resident hears if it is set back
    values = read(name)
    now = clock.last_admitted(label, before) if values is None else values.get(key)
    if setting and setting.accumulates:
        after = _joined(before, now, after)
    elif not clock.admit(
        label, time, now if callable(now) else before, now, after
    ):  # no copy of that is equal
        return
    if values is None:
        tracker.received.unwritten.setdefault(name, {})[key] = after
    if setting and not equal(now, after):
        when_imported(package_of(name), lambda module: setting.write(module, {key: after}))


def _joined(before: list[Any], now: Any, after: list[Any]) -> list[Any]:
    """Add to a list as it is `now` what a job has added at either end, and drop what that has dropped."""
    first = next((at for at, each in enumerate(after) if each in before), len(after))
    front, back = ([each for each in part if each not in before] for part in (after[:first], after[first:]))
    kept = [each for each in now or () if each not in front and (each in after or each not in before)]
    return [*front, *kept, *(each for each in back if each not in kept)]
