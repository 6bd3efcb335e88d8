"""Triton's interpreter, without two costs that change no result."""

import contextlib
import dataclasses
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
from triton.runtime import interpreter

_triton: Any = interpreter
# It keeps the running kernel's state in its own module.
_lock = threading.Lock()
# It checks every sum of integers for overflow, and then drops the result.
_builder = _triton.interpreter_builder
_builder.options = dataclasses.replace(_builder.options, sanitize_overflow=False)


@contextlib.contextmanager
def interpreting() -> Iterator[None]:
    """For one launch. Triton would patch its language again at every call of a function."""
    with _lock, np.errstate(all="ignore"):
        patch, by_module = _triton._patch_lang, dict[str, Any]()

        def patch_once(function: Any) -> Any:
            if function.__module__ not in by_module:
                by_module[function.__module__] = patch(function)
            return by_module[function.__module__]

        _triton._patch_lang = patch_once
        try:
            yield
        finally:
            _triton._patch_lang = patch
