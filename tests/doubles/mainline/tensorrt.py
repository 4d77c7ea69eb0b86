"""With this folder on the path, importing TensorRT gives the double."""

import sys

from tests.doubles.module import make

sys.modules[__name__] = make(__name__, __spec__)
