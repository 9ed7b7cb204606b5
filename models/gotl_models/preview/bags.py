"""ROS 1 bags, ROS 2 bags and MCAP files as the loops that `gotl bridge ros2` would write."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import orjson
from rosbags.highlevel import AnyReader
from rosbags.interfaces import Nodetype
from rosbags.typesys import Stores, get_typestore
from rosbags.typesys.store import Typestore

from gotl.bridges import ros2_values
from gotl.bridges.ros2_values import OWN_TOPICS, TRANSFORMS, TREE_PERIOD_S, Field, Tree
from gotl.runtime.limits import MAX_LINE_BYTES
from gotl_models.preview.recording import RecordedSignal, Series, numbers_of, spread
from gotl_models.progress import progress
from gotl_models.traces.table import say
from gotl_protocol.errors import GotlError
from gotl_protocol.wire.values import NUMBER_TYPES, fields, matcher

MAX_BYTES = 32 * 2**20
"""Of messages as JSON. They are held as objects, which take ten times that."""

_LONG_ARRAY = 16

_Message = tuple[int, int, Any]
"""Its time in nanoseconds, its size as ROS sends it, and its value."""


def read_bag(path: Path, wanted: Callable[[str], object]) -> list[Series]:
    if path.is_dir() and not (path / "metadata.yaml").exists():
        raise GotlError(
            f"{path} is a folder without metadata.yaml; name a file, or the folder of a ROS 2 bag"
        )
    try:
        # Bags from before ROS 2 Iron do not hold their types.
        with AnyReader([path], default_typestore=get_typestore(Stores.ROS2_HUMBLE)) as reader:
            topics, stamps = _read_topics(reader, path, wanted)
    except Exception as error:  # a damaged file raises whatever its storage or its compression does
        raise GotlError(f"cannot read {path} as a ROS bag: {error!s:.200}") from error
    first_ns = min((message[0] for messages in topics.values() for message in messages), default=0)
    return [_series(name, messages, stamps[name], first_ns) for name, messages in topics.items()]


def _read_topics(
    reader: AnyReader, path: Path, wanted: Callable[[str], object]
) -> tuple[dict[str, list[_Message]], dict[str, list[str]]]:
    topics: dict[str, list[_Message]] = defaultdict(list)
    store, stamps, left_out, held_bytes = reader.typestore, {}, {}, 0
    describe = partial(_describe, store)
    reader_of = cache(lambda kind: ros2_values.reader_of(kind, describe))
    trees: dict[str, Tree] = {}
    chosen = [c for c in reader.connections if c.topic not in OWN_TOPICS and wanted(c.topic.lstrip("/"))]
    with progress("Reading", sum(each.msgcount for each in chosen) or 1) as advance:
        for connection, time_ns, data in reader.messages(chosen) if chosen else ():
            advance(1)
            name, kind = connection.topic.lstrip("/"), connection.msgtype
            if kind not in store.fielddefs:
                left_out[name] = f"the bag does not define its type, {kind}"
            if name in left_out and name not in topics:
                continue
            value = reader_of(kind)(reader.deserialize(data, kind)) if len(data) <= MAX_LINE_BYTES else None
            if value is not None and kind == TRANSFORMS:
                tree = trees.setdefault(name, Tree(name.endswith("_static")))
                tree.add(value, time_ns / 1e9)
                value = tree.value()
            if value is None or (size_bytes := len(orjson.dumps(value))) > MAX_LINE_BYTES:
                left_out[name] = f"a {kind} of {len(data):,} bytes is too large: a sample is 64 KiB of JSON"
                continue
            if name not in stamps:
                stamps[name] = ros2_values.stamps_of(kind, describe)
            messages = topics[name]
            if (
                kind == TRANSFORMS
                and messages
                and (due_ns := messages[-1][0]) + 1e9 * TREE_PERIOD_S > time_ns
            ):
                # The bridge sends it with whatever else comes before the tree's next turn.
                if due_ns > time_ns:
                    messages[-1] = due_ns, messages[-1][1] + len(data), value
                    continue
                time_ns = due_ns + round(1e9 * TREE_PERIOD_S)
            messages.append((time_ns, len(data), value))
            if (held_bytes := held_bytes + size_bytes) > MAX_BYTES:
                seconds = (time_ns - reader.start_time) / 1e9
                say(path, f"only the first {seconds:,.0f} s are read; choose fewer topics with --signal")
                break
    for name, why in left_out.items():
        say(path, f"left out /{name}: {why}")
    return topics, stamps


def _describe(store: Typestore, kind: str) -> Iterator[Field]:
    node: Any
    for name, node in store.fielddefs[kind][1]:
        is_list = node[0] in (Nodetype.ARRAY, Nodetype.SEQUENCE)
        item = node[1][0] if is_list else node
        if item[0] == Nodetype.NAME:
            yield Field(name, item[1], is_list)
        else:
            yield Field(
                name, ros2_values.FLOAT if item[1][0].startswith("float") else ros2_values.PLAIN, is_list
            )


def _series(name: str, messages: list[_Message], stamps: list[str], first_ns: int) -> Series:
    times_ns, sizes, values = zip(*sorted(messages, key=lambda message: message[0]), strict=True)
    numeric: dict[str, None] = {}
    known: dict[tuple[Any, ...], int] = {}
    states = []
    for value in values:
        shape = tuple((path, ... if type(leaf) in NUMBER_TYPES else leaf) for path, leaf in fields(value))
        if shape not in known:
            numeric |= {path: None for path, leaf in shape if leaf is ...}
        states.append(known.setdefault(shape, len(known)))
    is_stamp = matcher(f"{stamp}.*" for stamp in stamps)
    paths = [path for path in numeric if not is_stamp(path)]
    numbers = numbers_of(values, paths)
    arrays = defaultdict(list)
    for column, path in enumerate(paths):
        parent, _, last = path[:-1].rpartition(".")
        arrays[parent if last.isdigit() else path[:-1]].append(column)
    signals = []
    for field, columns in arrays.items():
        groups = {field: columns} if len(columns) > _LONG_ARRAY else {paths[i][:-1]: [i] for i in columns}
        for each, own in groups.items():
            span = np.nanmax(np.nanmax(numbers[:, own], 0) - np.nanmin(numbers[:, own], 0))
            signals.append(RecordedSignal(f"{name}.{each}", each, own, float(span)))
    time_ms = spread(((np.array(times_ns) - first_ns) / 1e6).round(3))
    return Series(name, time_ms, values, np.array(sizes), numbers, paths, signals, np.array(states), stamps)
