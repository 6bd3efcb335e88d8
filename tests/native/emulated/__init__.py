"""A pytest plugin that puts the extension named by `EMULATED_EXTENSION` in the real one's place.

It acts on import, since `conftest.py` files load the extension before any hook runs.
"""

import importlib.util
import os
import sys

from splitserve.backends import cpu

NAME = f"{cpu.__name__}._native"

assert NAME not in sys.modules
spec = importlib.util.spec_from_file_location(NAME, os.environ["EMULATED_EXTENSION"])
sys.modules[NAME] = cpu._native = importlib.util.module_from_spec(spec)
spec.loader.exec_module(cpu._native)
