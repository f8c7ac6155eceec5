"""Hashes of the package's source code, for cache invalidation."""

import hashlib
import re
from functools import cache
from pathlib import Path

_SOURCE_ROOT = Path(__file__).parent.parent.parent
_IMPORT_PATTERN = re.compile(r"^ *from (skmbm[\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)


@cache
def hash_sources(*modules: str) -> str:
    """Return a hash of the source of `modules` and of their transitive skmbm imports."""
    visited = set[str]()
    pending = set(modules)
    while pending:
        visited |= pending
        pending = {name for module in pending for name in _find_imports(module)} - visited
    text = "".join(_read_source(module) for module in sorted(visited))
    return hashlib.sha256(text.encode()).hexdigest()[:16]


@cache
def _read_source(module: str) -> str:
    """Return the source of `module`, or an empty string if there is no such module."""
    stem = _SOURCE_ROOT.joinpath(*module.split("."))
    path = stem / "__init__.py" if stem.is_dir() else stem.with_suffix(".py")
    return path.read_text("utf-8") if path.is_file() else ""


@cache
def _find_imports(module: str) -> set[str]:
    """Return the modules that `module` imports from, and the imported names (possibly modules)."""
    imported_names = set()
    for origin, names in _IMPORT_PATTERN.findall(_read_source(module)):
        imported_names |= {origin, *(f"{origin}.{name}" for name in re.findall(r"\w+", names))}
    return imported_names
