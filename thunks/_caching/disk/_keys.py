"""What a computation's entries on disk are filed under.

A fingerprint is enough for code that JAX traces. Other code adds its `Identity`, which is read anew
on each look at the disk. A run may change that identity, by counting itself or filling a cache, so
we remember which changes the code made itself and go on filing under the identity from before them.
"""

import functools
import weakref
from collections.abc import Iterator
from types import FunctionType
from typing import NamedTuple

from thunks._caching._computation import Computation
from thunks._caching._origin import CallOrigin
from thunks._caching.disk._digest import NoValue
from thunks._caching.disk._earlier import DiskKey, earlier_keys
from thunks._caching.disk._identity import Identity, is_library
from thunks._compat.settings import Numerical

Identities = tuple[str, ...]  # of each piece of code that a computation's fingerprint does not show


class _Seen(NamedTuple):
    filed: Identities  # not counting the changes that the code made itself
    now: Identities
    earlier: dict[Numerical, list[DiskKey]]  # made before the first run, which may change them


_seen: weakref.WeakKeyDictionary[Computation, _Seen] = weakref.WeakKeyDictionary()
# From the identity that a function's last run left behind, to the one that it is filed under.
_filed_under: dict[str, str] = {}


def keys(c: Computation, settings: Numerical) -> Iterator[DiskKey]:
    """Where an entry belongs, then where earlier releases put it, if no other can be there."""
    yield _key(c, settings, identities(c) if c.fingerprint.is_opaque else None)
    if c.fingerprint.is_opaque:
        seen = _seen[c]
        if settings not in seen.earlier:
            seen.earlier[settings] = earlier_keys(c, settings)
        yield from seen.earlier[settings]


def key_after_run(c: Computation, settings: Numerical) -> DiskKey:
    """Where to write the entry. Takes note of what the run changed."""
    if not c.fingerprint.is_opaque:
        return _key(c, settings, None)
    before = _seen[c]
    try:
        now = _identities_now(c)
    except NoValue:  # the next look refuses it
        now = before.now
    for filed, old, new in zip(before.filed, before.now, now):
        if new != old:
            _filed_under.pop(old, None)
            _filed_under[new] = filed
    _seen[c] = before._replace(now=now)
    return _key(c, settings, before.filed)


def identities(c: Computation) -> Identities:
    """The identities to file under. Raises if the code cannot be told from its likes."""
    before = _seen.get(c)
    try:
        now = _identities_now(c)
    except NoValue as error:
        raise ValueError(
            f"memoize: {c.name} calls code that JAX cannot trace, so its key on disk holds the "
            f"values that it uses. But the repr {error} does not spell out a value. Replace that "
            "object by numbers, strings, arrays or dataclasses. Or keep it in a global, and "
            "memoize a plain function that has a version of its own."
        ) from None
    if before is None or now != before.now:
        before = _seen[c] = _Seen(tuple(_filed_under.get(x, x) for x in now), now, {})
    return before.filed


def _identities_now(c: Computation) -> Identities:
    for origin in c.origin, *c.fingerprint.callees:
        if " at 0x" in repr(origin.call):
            raise NoValue(repr(origin.call))
    of_origin = functools.cache(lambda origin: _identity(origin.fn, origin))
    pieces = [(author or c.origin, callback) for author, callback in c.fingerprint.unseen]
    return tuple(
        _identity(callback, origin) if _is_users(callback, origin) else of_origin(origin)
        for origin, callback in pieces
    )


def _is_users(callback: object, origin: CallOrigin) -> bool:
    """A library's callback may hold anything, such as Equinox's random bytes. Its caller counts."""
    if isinstance(callback, FunctionType):
        return not is_library(callback, origin.module)
    return callback is not None


def _identity(code: object, origin: CallOrigin) -> str:
    return Identity(code, (origin.static, origin.version, origin.x64), origin.module).digest


def _key(c: Computation, settings: Numerical, unseen: Identities | None) -> DiskKey:
    origin, digest = c.origin, c.fingerprint.digest
    if unseen is not None:
        named = [(o.name, o.version, o.call) for o in (origin, *c.fingerprint.callees)]
        return DiskKey((origin.version, digest, settings, named, unseen))
    if settings:  # the two empty lists are part of format 1
        return DiskKey((origin.version, digest, settings, [], []))
    return DiskKey(
        (origin.version, digest if c.fingerprint.is_complete else (digest, origin.printed))
    )
