"""A pytest plugin that puts the extensions in the folder `OTHER_BUILD` in the real ones' places.

It acts on import, since `conftest.py` files load the extensions before any hook runs.
"""

import importlib.util
import os
import sys
from pathlib import Path

from splitserve import transport
from splitserve.backends import cpu

PACKAGES = {"_native": cpu, "_stream_copy": transport}

paths = list(Path(os.environ["OTHER_BUILD"]).glob("_*.so"))
assert paths
for path in paths:
    stem = path.name.partition(".")[0]
    name = f"{PACKAGES[stem].__name__}.{stem}"
    assert name not in sys.modules
    spec = importlib.util.spec_from_file_location(name, path)
    sys.modules[name] = importlib.util.module_from_spec(spec)
    setattr(PACKAGES[stem], stem, sys.modules[name])
    spec.loader.exec_module(sys.modules[name])
