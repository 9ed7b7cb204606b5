"""Any JSON value as a skeleton, which crosses the link once, and a flat list of leaves.

A skeleton lists the value's nodes depth first: "" for a leaf, a list of keys for an object, n for an array
of n nodes, and -n for an array of n leaves.
"""

import fnmatch
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

MAX_DEPTH = 32
MAX_LEAVES = 2**15
"""More than fit in an app's line."""
MAX_NAME_BYTES = 200
MAX_LOOP = 0xFFFF

LoopId = int | str
Skeleton = list[str | int | list[str]]
SCALAR: Skeleton = [""]
NUMBER_TYPES = frozenset((int, float))

_LEAF_TYPES = frozenset((int, float, bool, str, type(None)))


def flatten(value: Any) -> tuple[Skeleton, list[Any]]:
    """Raises `ValueError` for one that is nested too deeply."""
    if type(value) in _LEAF_TYPES:
        return SCALAR, [value]
    if type(value) is dict and _LEAF_TYPES.issuperset(map(type, value.values())):
        return [list(value), *SCALAR * len(value)], list(value.values())
    skeleton: Skeleton = []
    leaves: list[Any] = []
    _flatten(value, skeleton, leaves, 0)
    return skeleton, leaves


def build(skeleton: Skeleton, leaves: Sequence[Any]) -> Any:
    """The value again. A skeleton that is cut short or too deep raises `ValueError`."""
    if skeleton == SCALAR:
        return leaves[0]
    if skeleton and type(keys := skeleton[0]) is list and skeleton[1:] == SCALAR * len(keys):
        return dict(zip(keys, leaves, strict=True))
    try:
        return _build(next(nodes := iter(skeleton)), nodes, iter(leaves), 0)
    except StopIteration:
        raise ValueError("not a skeleton") from None


def _flatten(node: Any, skeleton: Skeleton, leaves: list[Any], depth: int) -> None:
    if depth == MAX_DEPTH:
        raise ValueError(f"the value is nested over {MAX_DEPTH} levels deep")
    if type(node) is dict:
        skeleton.append(list(node))
        node = node.values()
    elif node and _LEAF_TYPES.issuperset(map(type, node)):
        skeleton.append(-len(node))
        leaves += node
        return
    else:
        skeleton.append(len(node))
    for child in node:
        if type(child) in _LEAF_TYPES:
            skeleton.append("")
            leaves.append(child)
        else:
            _flatten(child, skeleton, leaves, depth + 1)


def _build(node: Any, nodes: Iterator[Any], leaves: Iterator[Any], depth: int) -> Any:
    if depth > MAX_DEPTH:
        raise ValueError("not a skeleton")
    if type(node) is str:
        return next(leaves)
    if type(node) is int and node < 0:
        return list(islice(leaves, -node))
    children = []
    for _ in node if type(node) is list else range(node):
        child = next(nodes)
        children.append(
            next(leaves) if child == "" and depth < MAX_DEPTH else _build(child, nodes, leaves, depth + 1)
        )
    return dict(zip(node, children, strict=True)) if type(node) is list else children


def leaf_count(skeleton: Skeleton) -> int:
    return sum(
        1 if isinstance(node, str) else max(-node, 0) for node in skeleton if not isinstance(node, list)
    )


def fields(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Each leaf, in the order of `flatten`, after its dotted path with a dot at the end."""
    if type(value) in _LEAF_TYPES:
        yield path, value
    else:
        for key, child in value.items() if type(value) is dict else enumerate(value):
            yield from fields(child, f"{path}{key}.")


def is_name(text: Any) -> bool:
    return type(text) is str and 0 < len(text.encode(errors="replace")) <= MAX_NAME_BYTES


def matcher(patterns: Iterable[str]) -> Callable[[str], object]:
    """True for a name that fits one of the patterns, in which `*` stands for any text."""
    escaped = (pattern.replace("[", "[[]").replace("?", "[?]") for pattern in patterns)
    return re.compile("|".join(map(fnmatch.translate, escaped)) or "(?!)").match
