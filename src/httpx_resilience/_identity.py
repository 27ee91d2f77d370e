"""Telling apart callers whose requests look the same."""

import secrets
import weakref

_identities: dict[int, str] = {}


def identity_of(holder: object) -> str:
    """A name for an object that may hold credentials which we cannot see."""
    key = id(holder)
    if key not in _identities:
        _identities[key] = secrets.token_hex(16)
        weakref.finalize(holder, _identities.__delitem__, key)
    return _identities[key]
