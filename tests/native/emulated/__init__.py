"""A pytest plugin that puts the extension named by `EMULATED_EXTENSION` in the real one's place."""

import importlib.util
import os
import sys

from splitserve.backends import cpu


def pytest_configure():
    name = f"{cpu.__name__}._native"
    assert name not in sys.modules
    spec = importlib.util.spec_from_file_location(name, os.environ["EMULATED_EXTENSION"])
    sys.modules[name] = cpu._native = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(cpu._native)
