from pathlib import Path

import polars as pl
import pytest

from gotl_models.traces.table import SCHEMA, read_table, write_table
from gotl_protocol.errors import GotlError

LEAST = {
    "run": "a",
    "loop": 1,
    "step": [1, 0],
    "time_ms": [10, 0],
    "x": [[2.0], [1.0]],
    "admitted": [True, False],
}


def foreign(tmp_path, metadata=None, **columns):
    path = tmp_path / "other [tool].parquet"
    table = pl.DataFrame({name: values for name, values in (LEAST | columns).items() if values is not None})
    table.write_parquet(path, metadata=metadata)
    return path


def test_required_columns_are_enough_and_rows_are_sorted(tmp_path):
    table = read_table(foreign(tmp_path))
    assert table.schema == SCHEMA
    assert table["x"].to_list() == [[1.0], [2.0]]
    assert table["rtt_ms"].to_list() == [None, None]


def test_types_of_other_tools_are_accepted(tmp_path):
    path = foreign(
        tmp_path,
        run=pl.Series(["a", "a"], dtype=pl.Categorical),
        x=pl.Series([[2, 3], [0, 1]], dtype=pl.Array(pl.Float32, 2)),
        admitted=[1, 0],
        u=[0.5, None],
        delay_steps=[2.0, float("nan")],
        reference=[None, None],
    )
    rows = read_table(path).select("run", "x", "admitted", "u", "delay_steps", "reference").rows()
    assert rows == [("a", [0.0, 1.0], False, None, None, None), ("a", [2.0, 3.0], True, [0.5], 2, None)]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"admitted": None}, "no column admitted"),
        ({"step": [3, 3]}, "step 3 appears twice"),
        ({"step": [0.5, 1.0]}, "column step"),
        ({"admitted": [2, 0]}, "column admitted"),
        ({"admitted": [True, None]}, "admitted is empty in row 2"),
        ({"x": ["a", "b"]}, "column x"),
        ({"x": [[1.0], [1.0, 2.0]]}, "another length"),
        ({"x": [[1.0], [float("inf")]]}, "step 0 has an x that is empty or not finite"),
        ({"rtt_ms": [-1.0, None]}, "rtt_ms"),
        ({"metadata": {"gotl.traces.version": "3"}}, "upgrade gotl"),
    ],
)
def test_faults_are_named(tmp_path, columns, message):
    with pytest.raises(GotlError, match=message):
        read_table(foreign(tmp_path, **columns))


@pytest.mark.parametrize("keep", [0, 3, 300])
def test_a_cut_file_is_refused(tmp_path, keep):
    path = foreign(tmp_path)
    path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(GotlError, match="not a readable Parquet file"):
        read_table(path)


def test_format_1_opens_and_survives_writing(tmp_path):
    table = read_table(Path(__file__).parents[2] / "formats" / "traces-1.parquet")
    assert table.row(0)[:15] == (
        "a",
        1,
        0,
        0.0,
        [0.25],
        True,
        None,
        [0.5],
        None,
        None,
        None,
        None,
        True,
        1,
        15.5,
    )
    write_table(table, tmp_path / "copy.parquet")
    assert read_table(tmp_path / "copy.parquet").equals(table)
    assert pl.read_parquet_metadata(tmp_path / "copy.parquet")["gotl.traces.version"] == "1"
