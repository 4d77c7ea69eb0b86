"""A digest of the user's code, to tell a changed metric or operator from the same one again.

It covers the helper modules that the code imports, and no installed package. Files that the code
reads are beyond it, so no run with samples may rest on it.
"""

from __future__ import annotations

import contextlib
import dis
import functools
import hashlib
import importlib.util
import pickle
import types
import uuid
from collections.abc import Iterator
from pathlib import Path

from trtq.errors import InputError
from trtq.samples.scripts import compile_script, importing_beside, is_helper
from trtq.system.files import file_digest


def code_digest(code: object) -> str:
    """Of a built-in metric's name, a script, a library, a function, or a dict of functions."""
    if isinstance(code, str):
        return code
    if not isinstance(code, Path):
        return _function_digest(code)
    digests = [file_digest(code)]
    if code.suffix.lower() == ".py":
        with importing_beside(code):
            digests += _helper_digests(compile_script(code), set())
    return digests[0] if len(digests) == 1 else hashlib.sha256(str(digests).encode()).hexdigest()


def _helper_digests(code: types.CodeType, seen: set[str]) -> Iterator[str]:
    """Imports are read and not run, so those inside a function count too."""
    for inner in _nested(code):
        imports = (each for each in dis.get_instructions(inner) if each.opname == "IMPORT_NAME")
        for name in (each.argval.partition(".")[0] for each in imports):
            if name in seen:
                continue
            seen.add(name)
            for file in _helper_files(name):
                yield file_digest(file)
                with contextlib.suppress(InputError):  # a file that nothing imports may be broken
                    yield from _helper_digests(compile_script(file), seen)


def _helper_files(name: str) -> list[Path]:
    """A package counts whole."""
    try:
        spec = importlib.util.find_spec(name)
    except ValueError:  # a relative import, or __main__
        return []
    if spec is None or not is_helper(spec):
        return []
    if spec.submodule_search_locations is None:
        return [Path(str(spec.origin))]
    folders = map(Path, spec.submodule_search_locations)
    return sorted({file for each in folders for file in each.rglob("*.py") if file.is_file()})


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested(constant)


def _function_digest(function: object) -> str:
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
    elif isinstance(value, (dict, set, frozenset)):  # a set's order differs between processes
        keys = sorted(value, key=str)
        yield from _contents(
            [(k, value[k]) for k in keys] if isinstance(value, dict) else keys, seen
        )
    elif isinstance(value, functools.partial):
        yield from _contents((value.func, value.args, list(value.keywords.items())), seen)
    elif isinstance(value, types.MethodType):
        yield from _contents((value.__func__, value.__self__), seen)
    elif isinstance(value, types.FunctionType):
        if id(value) not in seen:
            seen.add(id(value))
            yield from _contents((value.__code__, _referred_to(value)), seen)
            yield from map(str.encode, _helper_digests(value.__code__, set()))
    else:
        yield pickle.dumps(value)
        if callable(value) and isinstance(type(value).__call__, types.FunctionType):
            yield from _contents(type(value).__call__, seen)


def _referred_to(function: types.FunctionType) -> list[object]:
    """Its defaults, its closure, and what it names among its globals and in helper modules."""
    values: list[object] = [function.__defaults__, list((function.__kwdefaults__ or {}).items())]
    values += [cell.cell_contents for cell in function.__closure__ or ()]
    names = [name for code in _nested(function.__code__) for name in code.co_names]
    values += [function.__globals__[name] for name in names if name in function.__globals__]
    visited = set()
    for value in values:  # which grows, for `package.module.function`
        if not isinstance(value, types.ModuleType) or value in visited:
            continue
        visited.add(value)
        if value.__spec__ and is_helper(value.__spec__):
            values += [vars(value)[name] for name in names if name in vars(value)]
    return values
