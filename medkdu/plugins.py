"""Users' own parts: named in a recipe as `package.module:name`, or given in Python as objects.

Each part has a digest of the user's code that it runs, so that an edited part never passes for the old one. That is
taken from source files for a named part, and from the code in memory for an object.
"""

import ast
import hashlib
import inspect
import io
import pickle
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from importlib.util import resolve_name as absolute_name
from pathlib import Path
from pkgutil import resolve_name
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from medkdu.errors import InputError

# The start of the name of an object that exists only in the process that gave it.
_IN_MEMORY = "<object>:"
_OBJECTS: dict[str, Any] = {}


_LIBRARY_FOLDERS = (Path(sysconfig.get_path("stdlib")), Path(__file__).parent)


class _Source(NamedTuple):
    """A module's file as it was when it was `imported`, and the names that it imports."""

    imported: ModuleSpec | None
    digest: str
    imports: list[str]


_SOURCES: dict[str, _Source] = {}


def is_own(name: str) -> bool:
    """Return whether `name` stands for a user's own part, and not for one of medkdu's."""
    return ":" in name


def needs_import(name: str) -> bool:
    """Return whether `resolve` would run code that the user has not handed to this process."""
    return is_own(name) and name not in _OBJECTS


def name_of(part: Any) -> str:
    """Return the name under which a recipe holds an object: its import path if it has one."""
    module = getattr(part, "__module__", "__main__")
    name = f"{module}:{getattr(part, '__qualname__', '')}"
    importable = False
    if module != "__main__" and module in sys.modules:
        with suppress(AttributeError, ValueError):
            importable = resolve_name(name) is part
    if not importable:
        name = f"{_IN_MEMORY}{getattr(part, '__name__', type(part).__name__)}-{object_digest(part)}"
    _OBJECTS[name] = part
    return name


def resolve(name: str, key: str) -> Any:
    """Return the part that the recipe's `key` names, from the environment or else the working folder."""
    if name in _OBJECTS:
        return _OBJECTS[name]
    if name.startswith(_IN_MEMORY):
        raise InputError(
            f"{key} is {name}, which was given as a Python object and exists only in that process. To use it "
            "elsewhere, put it into a module, and name it as package.module:name."
        )
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        part = resolve_name(name)
    except Exception as error:  # importing runs the user's module, which may raise anything
        raise InputError(
            f"{key}={name} cannot be imported ({type(error).__name__}: {error}). Write it as package.module:name, "
            "and install that package or put it into the working folder."
        ) from error
    _imported_digests(name, part)  # before the files can be edited
    return part


def is_built_network(name: str) -> bool:
    """Return whether `model.encoder` names a network with its weights, and not something that builds one."""
    if not is_own(name):
        return False
    part = resolve(name, "model.encoder")
    return hasattr(part, "state_dict") and not inspect.isclass(part)


def code_digest(name: str) -> str:
    """Return text that changes with a part's module, and with the user's other modules that it imports.

    So an edited part is never taken for the old.
    """
    own = module_digest(name)
    if not is_own(name) or name.startswith(_IN_MEMORY):
        return own
    others = _imported_digests(name, resolve(name, "The recipe's part"))
    return f"{own}-{_short_digest(''.join(others).encode())}" if others else own


def module_digest(name: str) -> str:
    """Return text that changes with the one module that a part is named by."""
    if not is_own(name) or name.startswith(_IN_MEMORY):
        return name
    resolve(name, "The recipe's part")
    return f"{name}-{_source(name.partition(':')[0]).digest}"


def _imported_digests(name: str, part: Any) -> list[str]:
    """Read the module that `name` names, and return the digests of the others that the part may run.

    Those are the user's modules that it imports, however indirectly. Of an installed package, it is only the module
    that defines the part.
    """
    named = name.partition(":")[0]
    sources = {named: _source(named)}
    defining = getattr(part, "__module__", None) or named
    if defining.partition(".")[0] == named.partition(".")[0]:
        sources[defining] = _source(defining)
    waiting = [module for source in sources.values() for module in source.imports]
    while waiting:
        module = waiting.pop()
        if module not in sources and _is_the_users(_spec(module)):
            sources[module] = _source(module)
            waiting += sources[module].imports
    return [sources[module].digest for module in sorted(sources) if module != named]


def _source(module: str) -> _Source:
    """Read a module's file once for each import, since an edit takes effect only with the next."""
    imported = getattr(sys.modules.get(module), "__spec__", None)
    if imported is not None and module in _SOURCES and _SOURCES[module].imported is imported:
        return _SOURCES[module]
    spec = _spec(module)
    text = Path(spec.origin).read_bytes() if spec and spec.has_location and spec.origin else b""
    package = module if spec and spec.submodule_search_locations else module.rpartition(".")[0]
    imports = list(_imports(text, package)) if _is_the_users(spec) else []
    _SOURCES[module] = _Source(imported, _short_digest(text), imports)
    return _SOURCES[module]


def _spec(module: str) -> ModuleSpec | None:
    """Find a module without importing it or its package. What is no module gives None."""
    if module in sys.modules:
        return getattr(sys.modules[module], "__spec__", None)
    package = module.rpartition(".")[0]
    if not package:
        return find_spec(module)
    parent = _spec(package)
    folders = parent.submodule_search_locations if parent else None
    return PathFinder.find_spec(module.rpartition(".")[2], list(folders)) if folders else None


def _is_the_users(spec: ModuleSpec | None) -> bool:
    return bool(spec and spec.origin and spec.origin.endswith(".py") and not _is_library_file(spec.origin))


def _imports(text: bytes, package: str) -> Iterator[str]:
    """Yield each name in a source file's import statements that may be a module, also inside its functions."""
    with suppress(SyntaxError, ImportError):  # of a module that is never imported
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                module = absolute_name("." * node.level + (node.module or ""), package)
                yield from (module, *(f"{module}.{alias.name}" for alias in node.names))


def _short_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:12]


def object_digest(part: Any) -> str:
    """Return a hash of an object and of the user's code that it runs.

    The code is that in memory, which a file may no longer hold. A library's code counts by its name alone.
    """
    stream = io.BytesIO()
    _Describer(stream).dump(part)
    return hashlib.sha256(stream.getvalue()).hexdigest()[:12]


class _Describer(pickle.Pickler):
    """Pickles an object with its code. What it writes is only hashed, and could not be loaded."""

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
            return _describe_function(value) if isinstance(value, FunctionType) else _describe_class(value)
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


def _describe_function(function: FunctionType) -> list[Any]:
    description = [function.__name__, [cell.cell_contents for cell in function.__closure__ or ()]]
    if _is_library_file(function.__globals__.get("__file__")):
        return [function.__module__, *description]
    names = sorted(set(_names_in(function.__code__)) & function.__globals__.keys())
    used_globals = {name: function.__globals__[name] for name in names}
    return [*description, function.__code__, function.__defaults__, function.__kwdefaults__, used_globals]


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _describe_class(kind: type) -> list[Any]:
    module = sys.modules.get(kind.__module__)
    is_compiled = kind.__module__ != "__main__" and module is not None and not hasattr(module, "__file__")
    # A notebook or a debugger may run the user's code as __main__, from a library's file.
    if is_compiled or (kind.__module__ != "__main__" and _is_library_file(getattr(module, "__file__", None))):
        return [kind.__module__, kind.__qualname__]
    members = {name: value for name, value in vars(kind).items() if inspect.isfunction(value) or name[:2] != "__"}
    return [kind.__name__, kind.__bases__, members]


def _is_library_file(file: str | None) -> bool:
    if file is None:
        return False
    path = Path(file)
    return bool({"site-packages", "dist-packages"} & set(path.parts)) or any(map(path.is_relative_to, _LIBRARY_FOLDERS))
