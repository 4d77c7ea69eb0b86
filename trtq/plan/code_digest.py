"""A digest of what a Python function computes, so that the cache can tell two metrics apart."""

from __future__ import annotations

import functools
import hashlib
import pickle
import types
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path

from trtq.system.files import file_digest


def code_digest(code: object) -> str:
    if isinstance(code, str):
        return code
    if isinstance(code, Path):
        return file_digest(code)
    return function_digest(sorted(code.items()) if isinstance(code, Mapping) else code)


def function_digest(function: object) -> str:
    """It covers the code, and the values that the code refers to. Where one of those cannot be
    read, the digest equals no other."""
    digest = hashlib.sha256()
    try:
        for part in _contents(function, set()):
            digest.update(hashlib.sha256(part).digest())
    except Exception:  # pickling runs the user's code, which may raise anything
        return uuid.uuid4().hex
    return digest.hexdigest()


def _contents(value: object, seen: set[int]) -> Iterator[bytes]:
    if isinstance(value, types.ModuleType):
        yield value.__name__.encode()
    elif isinstance(value, types.CodeType):
        yield value.co_code
        yield from _contents((value.co_names, value.co_consts), seen)
    elif isinstance(value, (tuple, list)):
        yield str(len(value)).encode()
        for item in value:
            yield from _contents(item, seen)
    elif isinstance(value, functools.partial):
        yield from _contents((value.func, value.args, list(value.keywords.items())), seen)
    elif isinstance(value, types.MethodType):
        yield from _contents((value.__func__, value.__self__), seen)
    elif isinstance(value, types.FunctionType):
        if id(value) not in seen:
            seen.add(id(value))
            yield from _contents((value.__code__, _referred_to(value)), seen)
    else:
        yield pickle.dumps(value)
        if callable(value) and isinstance(type(value).__call__, types.FunctionType):
            yield from _contents(type(value).__call__, seen)


def _referred_to(function: types.FunctionType) -> list[object]:
    """Its defaults, its closure, and the globals that it names."""
    values: list[object] = [function.__defaults__, list((function.__kwdefaults__ or {}).items())]
    values += [cell.cell_contents for cell in function.__closure__ or ()]
    codes = [function.__code__]
    while codes:
        code = codes.pop()
        codes += [each for each in code.co_consts if isinstance(each, types.CodeType)]
        values += [function.__globals__[n] for n in code.co_names if n in function.__globals__]
    return values
