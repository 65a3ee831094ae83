"""Hashes a Python object with the user's code that it runs, so that an edited part never passes for the old."""

import hashlib
import inspect
import io
import pickle
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

_LIBRARY_FOLDERS = (Path(sysconfig.get_path("stdlib")), Path(__file__).parent)


def object_digest(part: Any) -> str:
    """The code is that in memory, which a file may no longer hold. A library's code counts by its name alone."""
    stream = io.BytesIO()
    _Describer(stream).dump(part)
    return hashlib.sha256(stream.getvalue()).hexdigest()[:12]


class _Describer(pickle.Pickler):
    """What it writes is only hashed, and could not be loaded."""

    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream, protocol=5)
        self._described: dict[int, Any] = {}

    def reducer_override(self, value: Any) -> Any:
        if value is tuple:
            return NotImplemented
        description = self._describe(value)
        return NotImplemented if description is None else (tuple, (description,))

    def _describe(self, value: Any) -> list[Any] | None:
        """Return what stands for `value`, or None where its ordinary pickle will do."""
        if isinstance(value, FunctionType | type):
            if id(value) in self._described:  # code may refer to itself
                return [value.__name__]
            self._described[id(value)] = value
            return _function(value) if isinstance(value, FunctionType) else _class(value)
        if isinstance(value, CodeType):
            return [value.co_code, value.co_consts, value.co_names]
        if isinstance(value, ModuleType):
            return [value.__name__]
        if isinstance(value, staticmethod | classmethod):
            return [value.__func__]
        if isinstance(value, property):
            return [value.fget]
        # A transform's generator is seeded anew at each use, so its state is no part of what it is.
        if isinstance(value, np.random.RandomState | np.random.Generator):
            return ["generator"]
        if "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor):  # its pickle holds an address
            return [tuple(value.shape), value.detach().cpu().double().numpy().tobytes()]
        try:
            value.__reduce_ex__(5)
        except Exception:  # such as a lock or an open file
            return [type(value).__name__]
        return None


def _function(function: FunctionType) -> list[Any]:
    description = [function.__name__, [cell.cell_contents for cell in function.__closure__ or ()]]
    if is_a_librarys(function.__globals__.get("__file__")):
        return [function.__module__, *description]
    names = sorted(set(_names(function.__code__)) & function.__globals__.keys())
    used_globals = {name: function.__globals__[name] for name in names}
    return [*description, function.__code__, function.__defaults__, function.__kwdefaults__, used_globals]


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _class(kind: type) -> list[Any]:
    module = sys.modules.get(kind.__module__)
    is_compiled = kind.__module__ != "__main__" and module is not None and not hasattr(module, "__file__")
    # A notebook or a debugger may run the user's code as __main__, from a library's file.
    if is_compiled or (kind.__module__ != "__main__" and is_a_librarys(getattr(module, "__file__", None))):
        return [kind.__module__, kind.__qualname__]
    members = {name: value for name, value in vars(kind).items() if inspect.isfunction(value) or name[:2] != "__"}
    return [kind.__name__, kind.__bases__, members]


def is_a_librarys(file: str | None) -> bool:
    if file is None:
        return False
    path = Path(file)
    return bool({"site-packages", "dist-packages"} & set(path.parts)) or any(map(path.is_relative_to, _LIBRARY_FOLDERS))
