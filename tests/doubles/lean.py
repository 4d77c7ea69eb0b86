"""NVIDIA's wheel of the lean runtime: a package that loads its library as it is imported."""

import os
import sys
from pathlib import Path

from tests.doubles.install import compile_library


def install_lean_wheel():
    """For a test on the doubles, which has a process and a folder of its own."""
    from tests.doubles.builder import LEAN_LIBRARY

    package = Path("site/tensorrt_lean_libs").absolute()
    package.mkdir(parents=True)
    compile_library(package / LEAN_LIBRARY, "")
    library = str(package / LEAN_LIBRARY)
    (package / "__init__.py").write_text(f"import ctypes\nctypes.CDLL({library!r})\n")
    sys.path.append(str(package.parent))
    os.environ["PYTHONPATH"] += f"{os.pathsep}{package.parent}"
