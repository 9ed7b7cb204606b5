"""Compiles plain functions over flat state (see `gotl_protocol.flat`) with numba."""

import dataclasses
import hashlib
import os
import shutil
import sys
import time
import typing
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, TypeVar

import numba
import numpy as np
from numba.core import event
from numba.extending import overload, register_jitable

from gotl_protocol.flat import bit_length, drop_first, sort_by, sort_first

F = TypeVar("F", bound=Callable[..., Any])

_OURS = ("gotl_protocol", "gotl_models")
_KEPT_S = 30 * 86_400  # compiled code that nothing has used for this long is removed
_DIGEST_DIGITS = 16
_registered: set[Callable[..., Any]] = {bit_length, drop_first, sort_by, sort_first}


class _Notice(event.Listener):  # type: ignore[misc]
    """Explains the silence of a first run to someone at a terminal."""

    told = False

    def on_start(self, started: Any) -> None:
        if not self.told and started.data["dispatcher"].py_func.__module__.startswith(_OURS):
            self.told = True
            print("Compiling, for up to a minute. Later runs reuse the result.", file=sys.stderr)

    def on_end(self, _: Any) -> None:
        pass


if os.isatty(2):
    event.register("numba:compile", _Notice())


@overload(sort_by)
def _sort_in_place(items, count, keys):  # type: ignore[no-untyped-def]
    def by_insertion(items, count, keys):  # type: ignore[no-untyped-def]  # numba's own sort makes arrays
        for end in range(1, count):
            item, hole = items[end], end
            while hole > 0 and keys[items[hole - 1]] > keys[item]:
                items[hole] = items[hole - 1]
                hole -= 1
            items[hole] = item

    return by_insertion


@overload(sort_first)
def _sort_plainly(items, count):  # type: ignore[no-untyped-def]
    def by_insertion(items, count):  # type: ignore[no-untyped-def]
        for end in range(1, count):
            item, hole = items[end], end
            while hole > 0 and items[hole - 1] > item:
                items[hole] = items[hole - 1]
                hole -= 1
            items[hole] = item

    return by_insertion


@overload(drop_first)
def _drop_in_place(items, count, dropped):  # type: ignore[no-untyped-def]
    def one_by_one(items, count, dropped):  # type: ignore[no-untyped-def]
        for at in range(count - dropped):
            items[at] = items[at + dropped]

    return one_by_one


@overload(bit_length)
def _count_bits(number):  # type: ignore[no-untyped-def]
    def by_shifting(number):  # type: ignore[no-untyped-def]
        bits = 0
        while number >> bits:
            bits += 1
        return bits

    return by_shifting


def lean_kernel(function: F) -> F:
    """A `kernel` that makes no arrays, and so is spared the counting of references to them.

    With the counting, five loops on `testbed` take 2.2 times as long under the shipped model, and 3.6 times under
    a threshold. numba has only the undocumented option `_nrt` for that, so `pyproject.toml` bounds its version.
    """
    return kernel(function, allocates=False)


def kernel(function: F, allocates: bool = True) -> F:
    """Compile `function` with every function of ours that it calls, which must be defined by now.

    The result releases the GIL, and is cached on disk.
    """
    callees: set[Callable[..., Any]] = set()
    sources = {Path(__file__).read_text()}  # the overloads above go into it too
    _explore(function, callees, sources)
    for callee in callees - _registered:
        fastmath = {"reassoc", "contract"} if hasattr(callee, "any_order") else False
        register_jitable(error_model="numpy", fastmath=fastmath)(callee)
    _registered.update(callees)
    # numba checks only the kernel's own file for edits, so the folder is named after all that goes in.
    digest = hashlib.sha256("\n".join(sorted(sources)).encode()).hexdigest()
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "gotl"
    folder = cache / digest[:_DIGEST_DIGITS]
    _keep_only_recent(folder)
    numba.config.CACHE_DIR = str(folder)
    return typing.cast(F, numba.njit(cache=True, nogil=True, error_model="numpy", _nrt=allocates)(function))


def _keep_only_recent(folder: Path) -> None:
    """Mark `folder` as used. If it is new, the code has changed, so look for those that earlier code left."""
    with suppress(OSError):  # the cache may be read-only, or another process may be at the same work
        if folder.exists():
            os.utime(folder)
            return
        for other in folder.parent.glob("[0-9a-f]" * _DIGEST_DIGITS):
            if time.time() - other.stat().st_mtime > _KEPT_S:
                shutil.rmtree(other)


def _explore(function: Callable[..., Any], callees: set[Any], sources: set[str]) -> None:
    """Collect the plain functions that `function` reaches, and the text of their code and constants."""
    sources.add(Path(function.__code__.co_filename).read_text())
    names = _names(function.__code__)
    values = [(name, function.__globals__.get(name)) for name in names]
    for _, module in list(values):
        if isinstance(module, ModuleType) and module.__name__.startswith(_OURS):
            values += [(name, getattr(module, name, None)) for name in names]
    for name, value in values:
        plain = getattr(value, "py_func", value)
        if isinstance(plain, int | float | tuple):
            sources.add(f"{name}={plain!r}")
        elif isinstance(plain, FunctionType) and plain.__module__.startswith(_OURS) and plain not in callees:
            callees.add(plain)
            _explore(plain, callees, sources)


def _names(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names(c) for c in code.co_consts if isinstance(c, CodeType)))


def pack(states: Sequence[Any]) -> Any:
    """Copy flat states of one class into a record array, whose items have the same attributes."""
    return np.array([_row(state) for state in states], _dtype(states[0], type(states[0]))).view(np.recarray)


def _dtype(value: Any, declared: Any) -> Any:
    if isinstance(value, list):
        return np.dtype((_dtype(value[0], typing.get_args(declared)[0]), (len(value),)))
    if dataclasses.is_dataclass(value):
        fields = [(f.name, _dtype(getattr(value, f.name), f.type)) for f in dataclasses.fields(value)]
        return np.dtype(fields, align=True)
    return np.dtype(declared)


def _row(value: Any) -> Any:
    if isinstance(value, list):
        return [_row(item) for item in value] if dataclasses.is_dataclass(value[0]) else value
    if dataclasses.is_dataclass(value):
        return tuple(_row(getattr(value, f.name)) for f in dataclasses.fields(value))
    return value
