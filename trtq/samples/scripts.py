"""Running a user's script: a data loader or a metric. It can import the modules beside it.

A helper is a module of the user's own, as opposed to an installed one. Those that a script brings
in are compiled from their source and forgotten after the command, so the next one sees any edit.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import sysconfig
import traceback
import types
from collections.abc import Callable, Iterator, Sequence
from importlib.machinery import ExtensionFileLoader, ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from typing import Any

from trtq.errors import InputError, TrtqError
from trtq.samples.text import read_error, read_text

_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


def compile_script(path: Path) -> types.CodeType:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise read_error(path, error) from None
    text = read_text(path) if b"\0" in content else content  # UTF-16
    with users_code(str(path)):
        return compile(text, str(path.absolute()), "exec", dont_inherit=True)


def load_script(path: Path, purpose: str) -> types.ModuleType:
    """Run the script, not as `__main__`."""
    module = types.ModuleType(f"trtq_{purpose}")
    module.__file__ = str(path.absolute())
    sys.modules[module.__name__] = module  # dataclasses and loaders' workers look it up
    with importing_beside(path), users_code(str(path)):
        before = list(sys.path)
        exec(compile_script(path), vars(module))
        _helpers.folders.update(each for each in sys.path if each not in before)
    return module


def load_function(path: Path, *names: str) -> Callable[..., Any]:
    """The first function of `names` that the script has."""
    module = load_script(path, names[0])
    defined = [name for name in names if callable(getattr(module, name, None))]
    if not defined:
        wanted = " or ".join(f"{name}()" for name in names)
        raise InputError(f"{path} defines no {wanted}. Add a function of that name.")
    function = getattr(module, defined[0])

    @functools.wraps(function)  # for its signature
    def call(*arguments: Any) -> Any:
        with importing_beside(path):
            return function(*arguments)

    call.__name__ = defined[0]
    return call


def is_helper(spec: ModuleSpec) -> bool:
    places = [spec.origin] if spec.has_location else spec.submodule_search_locations
    if not places or spec.name.partition(".")[0] == "trtq":
        return False
    place = Path(next(iter(places)) or "")
    is_installed = {"site-packages", "dist-packages"}.intersection(place.parts)
    return not is_installed and not place.is_relative_to(_STANDARD_LIBRARY)


class _SourceOnlyLoader(SourceFileLoader):
    """A .pyc goes by its source's size and time in seconds, which a quick edit leaves the same."""

    def get_code(self, fullname: str) -> types.CodeType:
        return self.source_to_code(self.get_data(self.path), self.path)


class _HelperFinder:
    def __init__(self) -> None:
        self.found: dict[str, ModuleSpec] = {}
        self.folders: set[str] = set()  # that scripts added to `sys.path`

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: types.ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target)
        if spec is None or not is_helper(spec):
            return None
        if isinstance(spec.loader, SourceFileLoader):
            spec.loader = _SourceOnlyLoader(name, spec.loader.path)
        self.found[name] = spec
        return spec


_helpers = _HelperFinder()


@contextlib.contextmanager
def importing_beside(path: Path) -> Iterator[None]:
    folder = str(path.absolute().parent)
    sys.path.insert(0, folder)
    sys.path_importer_cache.pop(folder, None)  # its listing may be out of date
    sys.meta_path.insert(sys.meta_path.index(PathFinder), _helpers)
    try:
        yield
    finally:
        sys.meta_path.remove(_helpers)
        with contextlib.suppress(ValueError):
            sys.path.remove(folder)


def forget_helpers() -> None:
    """But for packages with compiled code, which Python cannot import twice."""
    found, _helpers.found = _helpers.found, {}
    compiled = [name for name in found if isinstance(found[name].loader, ExtensionFileLoader)]
    kept = {name.partition(".")[0] for name in compiled}
    for name in found:
        package = name.partition(".")[0]
        if package in found and package not in kept:
            sys.modules.pop(name, None)
    while _helpers.folders:
        with contextlib.suppress(ValueError):
            sys.path.remove(_helpers.folders.pop())


@contextlib.contextmanager
def users_code(where: str) -> Iterator[None]:
    """What the user's code raises is an input error, with the line that raised it."""
    try:
        yield
    except (TrtqError, MemoryError):
        raise
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        theirs = [f for f in frames if Path(f.filename).parent != Path(__file__).parent]
        place = f" ({Path(theirs[-1].filename).name}, line {theirs[-1].lineno})" if theirs else ""
        raise InputError(
            f"{where}: your code raised {type(error).__name__}: {error}{place}. Mend it."
        ) from error
