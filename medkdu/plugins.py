"""Users' own parts: named in a recipe as `package.module:name`, or given in Python as objects."""

import ast
import hashlib
import inspect
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from importlib.util import resolve_name as absolute_name
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, NamedTuple

from medkdu.errors import InputError
from medkdu.object_digests import is_a_librarys, object_digest

# The start of the name of an object that exists only in the process that gave it.
_IN_MEMORY = "<object>:"
_OBJECTS: dict[str, Any] = {}


class _Source(NamedTuple):
    """A module's file as it was when it was `imported`, and the names that it imports."""

    imported: ModuleSpec | None
    digest: str
    imports: list[str]


_SOURCES: dict[str, _Source] = {}


def is_own(name: str) -> bool:
    """Whether `name` stands for a user's own part, and not for one of medkdu's."""
    return ":" in name


def needs_import(name: str) -> bool:
    """Whether `resolve` would run code that the user has not handed to this process."""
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
    """Whether `model.encoder` names a network with its weights, and not something that builds one."""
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
    return bool(spec and spec.origin and spec.origin.endswith(".py") and not is_a_librarys(spec.origin))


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
