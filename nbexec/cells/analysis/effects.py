"""Follows visible writes through calls of notebook functions, to the variables that they land on."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence

from nbexec.cells.analysis.facts import Call, CellFacts, Roots, Signature, joined, part_of


def mutated_roots(
    codes: Sequence[CellFacts], aliases: Mapping[str, list[Signature]], is_library: Callable[[str], bool]
) -> set[str]:
    """Return the roots that this code writes to, by itself or through the functions that it calls.

    With `def clear(v): v[:] = 0` and `def via(w): clear(w)`, the reader has marked only `$v`. For `via(X)`,
    one round over the calls marks `$w`, which is given as `$v`, and the next marks `X`.

    `aliases` has functions under other names. `is_library` tells whether a called name is a library's.
    """
    functions = {name: list(signatures) for name, signatures in aliases.items()}
    for facts in codes:
        for name, signatures in facts.functions.items():
            functions.setdefault(name, []).extend(signatures)
    mutated = {root for facts in codes for root in facts.mutated}
    attributes = {name for facts in codes for name in facts.mutated_attributes}
    for facts in codes:
        for name in attributes & facts.stored.keys():
            mutated.update(_direct(facts.stored[name]))
    if not functions:
        return mutated
    everything = [signature for signatures in functions.values() for signature in signatures]
    calls = [call for facts in codes for call in facts.calls]
    size = -1
    while size != len(mutated):
        size = len(mutated)
        any_writes = any(_writes_arguments(signature, mutated) for signature in everything)
        for call in calls:
            known = functions.get(call.name or "", [])
            for signature in known:
                _apply(call, signature, mutated)
            computed = call.name is None or (
                call.receiver is None and not known and not is_library(call.name)
            )
            given = (s for name in call.passed for s in functions.get(name, ()))
            if computed and any_writes:
                mutated.update(_direct(_arguments(call)))
            elif any(_writes_arguments(signature, mutated) for signature in given):  # as in map(f, rows)
                mutated.update(_direct(part_of(joined(_arguments(call), call.receiver or {}))))
    return mutated


def _direct(roots: Roots) -> list[str]:
    return [root for root, depth in roots.items() if not depth]


def _arguments(call: Call) -> Roots:
    return joined(*call.args, *call.named.values(), call.spread)


def _writes_arguments(signature: Signature, mutated: set[str]) -> bool:
    return not mutated.isdisjoint([*signature.named.values(), *signature.rest][signature.is_method :])


def _apply(call: Call, signature: Signature, mutated: set[str]) -> None:
    if call.result in mutated:
        mutated.update(_direct(part_of(signature.returns)))
    for parameter, roots in _pairs(call, signature):
        if parameter in mutated:  # how deep is not known
            mutated.update(_direct(part_of(roots)))


def _pairs(call: Call, signature: Signature) -> Iterator[tuple[str, Roots]]:
    parameters = list(signature.positional.values())[signature.is_method :]
    yield from zip(parameters, call.args, strict=False)
    extra = [*call.args[len(parameters) :], call.spread]
    for name, roots in call.named.items():
        if name in signature.named:
            yield signature.named[name], roots
        else:
            extra.append(roots)
    yield from ((parameter, joined(*extra)) for parameter in signature.rest)
    yield from ((parameter, call.spread) for parameter in signature.named.values())
