"""Imports and runs the user's Python, apart from the rest of the process, and records what it reads."""

from __future__ import annotations

import functools
import importlib
import inspect
import os
import sys
import sysconfig
import traceback
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from contextvars import ContextVar
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch

_opened: ContextVar[set[str] | None] = ContextVar("opened", default=None)


def is_users(path: str | Path) -> bool:
    """Whether a file is the user's own, and not part of Python, a library, tensorsmith or the system."""
    if str(path).startswith("<"):
        return False
    real = Path(path).resolve()
    return not {"site-packages", "dist-packages"} & set(real.parts) and not any(
        real.is_relative_to(folder) for folder in _foreign_folders()
    )


@functools.cache
def _foreign_folders() -> tuple[Path, ...]:
    package = Path(sys.modules["tensorsmith"].__path__[0])
    ours = [package, *(child for child in package.iterdir() if child.is_symlink())]
    system = [Path(name) for name in (sysconfig.get_path("stdlib"), "/proc", "/sys")]
    return tuple(folder.resolve() for folder in (*ours, *system))


class _FreshLoader(SourceFileLoader):
    """Neither reads nor writes bytecode, which misses an edit that keeps a file's size within one second."""

    def get_code(self, fullname: str) -> CodeType:
        return compile(self.get_data(self.path), self.path, "exec", dont_inherit=True)

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["len"] = _length
        super().exec_module(module)


def _length(value: Any, /) -> int:
    """Python's own `len` makes a plain integer of a traced size, which freezes the axis."""
    return value.shape[0] if isinstance(value, torch.Tensor) and value.dim() else len(value)


class UserCode:
    """The modules of one model. They are in `sys.modules` only inside `active`."""

    def __init__(self, folder: Path) -> None:
        self._search = [str(folder)]
        self._siblings = {path.stem for path in folder.glob("*.py")}
        self._siblings |= {path.name for path in folder.iterdir() if path.is_dir()}
        self._siblings -= {"__main__", "tensorsmith"}
        self._names: set[str] = set()
        self._modules: dict[str, ModuleType] = {}
        self._opened: set[str] = set()
        importlib.invalidate_caches()

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        """Python's import hook: takes over the user's source files, and leaves the rest to other finders."""
        spec = PathFinder.find_spec(name, path)
        if spec is None or name.partition(".")[0] == "tensorsmith":
            return None
        if isinstance(spec.loader, SourceFileLoader) and spec.origin and is_users(spec.origin):
            spec.loader = _FreshLoader(name, spec.origin)
            self._names.add(name)
            return spec
        if spec.origin is None and all(map(is_users, spec.submodule_search_locations or ())):
            self._names.add(name)
        return None

    @contextmanager
    def active(self) -> Iterator[None]:
        hidden = {
            name: sys.modules.pop(name)
            for name, module in tuple(sys.modules.items())
            if name in self._modules or (name.partition(".")[0] in self._siblings and _is_local(module))
        }
        search = list(sys.path)
        sys.path[:0] = self._search
        sys.modules.update(self._modules)
        sys.meta_path.insert(sys.meta_path.index(PathFinder), self)
        try:
            with redirect_stdout(sys.stderr):
                yield
        finally:
            sys.meta_path.remove(self)
            self._search = [self._search[0], *(e for e in sys.path if e not in (*search, self._search[0]))]
            sys.path[:] = search
            self._modules = {name: sys.modules.pop(name) for name in self._names if name in sys.modules}
            sys.modules.update(hidden)

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Notes each file that Python opens for reading."""
        _listen()
        token = _opened.set(self._opened)
        try:
            yield
        finally:
            _opened.reset(token)

    def load(self, path: Path) -> ModuleType:
        """Runs `path` as a module, inside `active`."""
        name = path.stem.replace(".", "_")
        if name in sys.stdlib_module_names or name in sys.modules:
            name = f"_model_{name}"
        package = path.parent / "__init__.py"
        if package.is_file() and path != package and b"from ." in path.read_bytes():
            # As a member of its package, the file can use relative imports.
            self._run("_model_package", package)
            name = f"_model_package.{name}"
            return sys.modules.get(name) or self._run(name, path)
        return self._run(name, path)

    def _run(self, name: str, path: Path) -> ModuleType:
        spec = spec_from_file_location(name, path, loader=(loader := _FreshLoader(name, str(path))))
        if spec is None:
            raise ImportError(f"{path} is not a Python file")
        module = sys.modules[name] = module_from_spec(spec)
        self._names.add(name)
        loader.exec_module(module)
        return module

    def files(self, classes: Iterable[type]) -> set[Path]:
        """What was opened, and the user's files that `classes` and these modules refer to, at any depth."""
        found = {Path(name) for name in self._opened if not name.endswith(".pyc")}
        waiting = [*self._modules.values(), *(sys.modules.get(each.__module__) for each in classes)]
        seen: set[int] = set()
        while waiting:
            module = waiting.pop()
            if module is None or id(module) in seen:
                continue
            seen.add(id(module))
            if _is_local(module) and module.__name__ != "__main__":
                if file := vars(module).get("__file__"):
                    found.add(Path(file).absolute())
                for value in tuple(vars(module).values()):
                    if isinstance(value, ModuleType):
                        waiting.append(value)
                    elif isinstance(value, type | FunctionType):
                        waiting.append(sys.modules.get(value.__module__))
        return {path for path in found if path.is_file() and is_users(path)}

    def forget(self) -> None:
        """Drops the modules, and the tensors that their globals hold."""
        for module in self._modules.values():
            vars(module).clear()
        self._modules.clear()


def _is_local(module: object) -> bool:
    attributes = getattr(module, "__dict__", {})
    if isinstance(file := attributes.get("__file__"), str):
        return Path(file).is_absolute() and file.endswith(".py") and is_users(file)
    spec = attributes.get("__spec__")
    return isinstance(spec, ModuleSpec) and spec.origin is None and "__path__" in attributes


def _asked_by_user() -> bool:
    """False for a library's import and for a traceback's lines, which read their files once in a process."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if is_users(frame.f_code.co_filename):
            return True
        if frame.f_code.co_name == "<module>" or frame.f_globals.get("__name__") == "linecache":
            return False
    return False


@functools.cache
def _listen() -> None:
    """An audit hook cannot be removed, so there is one for the process, idle outside `recording`."""

    def hear(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and (opened := _opened.get()) is not None:
            path, _, flags = arguments
            if isinstance(path, int) or flags & (os.O_WRONLY | os.O_CREAT):
                return
            if is_users(os.fsdecode(path)) and _asked_by_user():
                opened.add(str(Path(os.fsdecode(path)).absolute()))

    sys.addaudithook(hear)
