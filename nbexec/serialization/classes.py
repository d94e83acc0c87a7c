"""Classes that cannot be imported. Each is made empty and then filled, since its members may refer to it."""

from __future__ import annotations

import abc
import contextlib
import dataclasses
import enum
import functools
import os
import re
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

import cloudpickle.cloudpickle as cloud
import xxhash

from nbexec.serialization import loading, owned
from nbexec.serialization.code import by_value, sketch
from nbexec.serialization.kinds import ATOMS

# Python and pickle fill these in by themselves, at any time.
INCIDENTAL = frozenset(
    {"__slotnames__", "__annotations__", "__firstlineno__", "_abc_impl", "__doc__"}
    | {"__annotate_func__", "__annotations_cache__"}
)
_WORD = re.compile(r"[^\W\d]\w*")


def annotations_of(thing: Any) -> dict[str, Any]:
    """Return its own annotations. From Python 3.14, one that cannot be worked out is given as text."""
    if sys.version_info < (3, 14):
        own = vars(thing).get("__annotations__") if isinstance(thing, type) else thing.__annotations__
        return dict(own) if isinstance(own, dict) else {}
    import annotationlib

    for form in (annotationlib.Format.VALUE, annotationlib.Format.STRING):
        with contextlib.suppress(Exception):
            return annotationlib.get_annotations(thing, format=form)
    return {}  # asking for them raises in the notebook too


def names_in_annotations(thing: Any) -> set[str]:
    """Return the names that `typing.get_type_hints` or pydantic would look up later."""
    names, pending = set(), list(annotations_of(thing).values())
    for hint in pending:
        if isinstance(text := getattr(hint, "__forward_arg__", hint), str):
            names.update(_WORD.findall(text))
        elif (
            type(hint).__module__ in ("typing", "types")
            and type(args := getattr(hint, "__args__", ())) is tuple
        ):
            pending += args
    return names


def members_of(cls: type) -> dict[str, Any]:
    state = (cloud._enum_getstate if issubclass(cls, enum.Enum) else cloud._class_getstate)(cls)[0]
    skipped = {"__annotate_func__", "__annotations_cache__", *vars(cls).get("_member_map_", ())}
    members = {
        k: v for k, v in state.items() if type(v) is not types.MemberDescriptorType and k not in skipped
    }
    # cloudpickle leaves out what a base has too, but a library's hook may give the empty class another value.
    own = ((k, v) for k, v in vars(cls).items() if k not in skipped and k not in ("__module__", "__doc__"))
    members |= {k: v for k, v in own if type(v) in ATOMS and not issubclass(cls, enum.Enum)}
    if annotations := annotations_of(cls):
        members.setdefault("__annotations__", annotations)
    return members


def reduce_class(cls: type) -> tuple[Any, ...]:
    tokens = loading.process_classes.tokens
    token, maker = tokens.get(cls) or tokens.setdefault(cls, (os.urandom(8).hex(), os.getpid()))
    loading.process_classes.by_token[token] = cls
    identity = (token, cls.__qualname__, outline(cls), maker != os.getpid())
    members = tuple(members_of(cls).items())
    if issubclass(cls, enum.Enum):
        values = tuple((name, each._value_, _raw(each)) for name, each in cls.__members__.items())
        attributes = tuple((name, _own_attributes(each)) for name, each in cls.__members__.items())
        args: Any = (type(cls), cls.__name__, cls.__bases__, cls.__module__, values)
        return rebuild_class, (*identity, make_enum, args), (members, attributes), None, None, fill_enum
    args = cloud._class_getnewargs(cls)[:4]
    if not issubclass(cls, tuple) and "__slots__" in vars(cls):
        args[3]["__slots__"] = cls.__slots__  # type: ignore[attr-defined]
    if fields := _fields_for_metaclass(cls):
        args = (*args, fields)
    return rebuild_class, (*identity, make_class, args), members, None, None, fill_class


def _fields_for_metaclass(cls: type) -> dict[str, dict[str, Any]]:
    """Return the flags of each field of a dataclass that a library's metaclass has made.

    What that derives from the fields may be kept outside the class, as Equinox registers it with JAX.
    """
    package = owned.package_of(type(cls).__module__)
    if "__dataclass_fields__" not in vars(cls) or package in ("builtins", "abc", "typing"):
        return {}
    own = (each for each in dataclasses.fields(cls) if each.name in annotations_of(cls))
    return {each.name: {k: v for k, v in each.metadata.items() if type(v) in ATOMS} for each in own}


@contextlib.contextmanager
def _without_hooks(meta: type, bases: Iterable[type], spared: Any) -> Iterator[None]:
    """Take away the hooks that ran when the class was defined. What they did travels by itself."""
    hooks = [(cls, "__init_subclass__") for base in bases for cls in base.__mro__]
    hooks += [(cls, name) for cls in meta.__mro__ for name in ("__prepare__", "__new__", "__init__")]
    taken = {(cls, name): vars(cls)[name] for cls, name in hooks if name in vars(cls) and not spared(cls)}
    for cls, name in taken:
        type.__delattr__(cls, name)
    try:
        yield
    finally:
        for (cls, name), hook in taken.items():
            type.__setattr__(cls, name, hook)


def make_class(
    meta: type, name: str, bases: tuple[Any, ...], members: dict[str, Any], fields: Any = None
) -> type:
    """Make the empty class, with blanks for these `fields` of a dataclass.

    A library's hooks do run, since it may keep what they do out of sight, unless they need the members.
    """

    def make(spared: Any, members: dict[str, Any] = members) -> type:
        with _without_hooks(meta, types.resolve_bases(bases), spared):
            return types.new_class(
                name, bases, {"metaclass": meta}, lambda namespace: _put(namespace, members)
            )

    def is_a_librarys(cls: type) -> bool:
        return not owned.is_users(cls.__module__)

    if fields:
        blanks = {key: dataclasses.field(metadata=flags, kw_only=True) for key, flags in fields.items()}
        with contextlib.suppress(Exception):
            made = make(is_a_librarys, members | blanks | {"__annotations__": dict.fromkeys(fields, Any)})
            for key in (key for key, blank in blanks.items() if vars(made).get(key) is blank):
                type.__delattr__(made, key)  # it was a decorator that made the dataclass
            return made
    try:
        return make(is_a_librarys)
    except Exception:
        return make(lambda cls: cls.__module__ in ("builtins", "abc", "typing") or cls.__flags__ & 1 << 8)


def _put(namespace: Any, members: dict[str, Any]) -> None:
    for name, member in members.items():  # an enum's namespace must see each
        namespace[name] = member


def _raw(member: Any) -> tuple[Any, ...]:
    """Return the arguments that make it as an instance of the type that its enum mixes in."""
    base = type(member)._member_type_
    if hasattr(base, "__getnewargs__"):
        return base.__getnewargs__(member)  # type: ignore[no-any-return]
    return () if base.__new__ is object.__new__ else base.__reduce__(member)[1]


def _own_attributes(member: Any) -> tuple[tuple[str, Any], ...]:
    kept = ("_value_", "_name_", "__objclass__", "_sort_order_", "_inverted_")
    return tuple(item for item in vars(member).items() if item[0] not in kept)


def make_enum(meta: type, name: str, bases: tuple[type, ...], module: str, values: Any) -> type:
    """Make an enum without its own `__new__` and `__init__`. Its members get their attributes later."""

    def new(cls: Any, position: int) -> Any:
        _, value, raw = values[position]
        member = cls._member_type_.__new__(cls, *raw)
        object.__setattr__(member, "_value_", value)
        return member

    members = {"__module__": module, "__new__": new, "__init__": lambda *_: None}
    cls = make_class(meta, name, bases, members | {each[0]: position for position, each in enumerate(values)})
    for stand_in in {"__init__", "__new_member__"} & vars(cls).keys():
        type.__delattr__(cls, stand_in)
    for name in {"_new_member_", "_use_args_"} & vars(cls).keys():
        type.__setattr__(cls, name, getattr(bases[-1], name))
    return cls


def fill_enum(cls: Any, state: tuple[Any, Any]) -> None:
    if id(cls) in loading.current().new_classes:
        for name, attributes in state[1]:
            vars(cls.__members__[name]).update(attributes)
    fill_class(cls, state[0])


def reduce_member(member: Any) -> tuple[Any, ...] | None:
    """Send a member by its name, since its value need not be equal to a copy of itself."""
    named = by_value(type(member)) and member._name_ in type(member).__members__
    return (rebuild_member, (type(member), member._name_)) if named else None


def rebuild_member(cls: Any, name: str) -> Any:
    return cls.__members__[name]


def rebuild_class(token: str, qualname: str, shape: str, received: bool, make: Any, args: Any) -> type:
    """Return this process's class for one that was sent by value, or else a new and empty one.

    Say a notebook sends `Run` to a job, which returns `Run(0.5)`. The job does not know the `token`, so it
    makes the class, and `fill_class` gives it its members. The result has the same token, by which the
    kernel finds its own `Run`. A kernel that has restarted knows no token. But the job had `received` the
    class, so it takes the notebook's `Run` if that has the same `shape`, and makes another if not.
    """
    loader = loading.current()
    classes = loader.classes or loading.process_classes
    known = classes.by_token.get(token)
    if known is not None and (known in classes.tokens or id(known) in loader.new_classes):
        if loader.refills(known, shape):
            loader.new_classes[id(known)] = (known, token)
        return known
    if (loader.adopt or received) and not loader.classes:
        first, *rest = qualname.split(".")
        again = functools.reduce(lambda at, name: getattr(at, name, None), rest, loader.namespace.get(first))
        if isinstance(again, type) and again.__qualname__ == qualname and by_value(again):
            if outline(again) == shape:
                return again
            if loader.adopt:
                loader.warnings.append(
                    f"The class `{qualname}` has changed since the job was submitted. "
                    "The job's objects belong to the class as it was."
                )
    cls = make(*args)
    cls.__qualname__ = qualname
    classes.by_token[token] = cls
    loader.new_classes[id(cls)] = (cls, token)
    return cls


def fill_class(cls: type, members: Any) -> None:
    """Give a new class its members. One that was there before is left, unless the loader `refills` it."""
    loader = loading.current()
    made = loader.new_classes.pop(id(cls), None)
    if made is not None:
        for name, member in members:
            if name == "_abc_impl":  # the classes that are registered with it
                for each in member:
                    abc.ABCMeta.register(cls, each)  # type: ignore[arg-type]
            else:
                type.__setattr__(cls, name, member)
        (loader.classes or loading.process_classes).tokens[cls] = (made[1], 0)


def outline(cls: type) -> str:
    """Return a digest that is equal for a class defined again from the same source, in any kernel."""
    members = [(k, sketch(v)) for k, v in sorted(vars(cls).items()) if k not in INCIDENTAL]
    bases = [outline(base) if base.__module__ == "__main__" else base.__name__ for base in cls.__bases__]
    return xxhash.xxh3_64_hexdigest(ascii((cls.__qualname__, bases, members)).encode())
