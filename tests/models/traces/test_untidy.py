"""Logs as loggers leave them, and the output of ping."""

import pytest

from gotl_models.traces import csv_cells
from gotl_models.traces.sources import read_sources
from support.daemons import run_gotl

CLEAN = [(0.0, [1.5, 2.0]), (250.0, [2.5, 3.0]), (500.0, [3.5, 4.0])]


def read(tmp_path, text, **options):
    (tmp_path / "log.csv").write_bytes(text.encode())
    return read_sources([tmp_path / "log.csv"], **options)


@pytest.mark.parametrize("piece_bytes", [7, 2**20])
@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("time_ms,x0,x1\n0,1.5,2\n250,2.5,3\n500,3.5,4", "every sample counts as sent"),
        ("time_ms,x0,x1\r0,1.5,2\r100,NaN,9\r250,2.5,3\r300,9,\r500,3.5,4\r", "lines 3, 5: a reading"),
        ('time_ms,x\n0,"[1.5, 2]"\n9,"[nan, 1]"\n250,2.5 3\n500,3.5 4\n750,"[1', "line 3: a reading"),
        ("time,x0,x1\n[s],m,m/s\n0,1.5,2\n0.25,2.5,3\n0.5,3.5,4\n", "line 2: units"),
        ("time_ms;x0;x1\r\n0;1,5;2\r\n250;2,5;3\r\n500;3,5;4\r\nTotal;7,5;9\r\n", "line 5: a total"),
        ("time_ms,x0,x1\n0,1.5,2\n250,2.5,3\n500,3.5,4\n750,4.", "line 5: cut short"),
        ("time_ms,x0,x1,admitted\n0,1.5,2,true\n250,2.5,3,true\n500,3.5,4,true\n750,4,5,tru", "5: cut short"),
        ("Time (s),x0,x1\n0.5,3.5,4\n0.25,2.5,3\n0,1.5,2\n", "newest row is first"),
        ("time_us,x0,x1\n0,1.5,2\n500000,3.5,4\n250000,2.5,3\n", "sorted"),
        ("t,x0,x1\n0,1.5,2\n0.25,2.5,3\n0.5,3.5,4\n", "read as time_s"),
        ("timestamp,x0,x1\n1700000000000,1.5,2\n1700000000250,2.5,3\n1700000000500,3.5,4\n", "as time_ms"),
        (
            "timestamp,x0,x1,note\n2026-03-29 00:59:59.75,1.5,2,\n"
            '2026-03-29T03:00:00+02:00,2.5,3,"two\nlines"\n2026-03-29T01:00:00.250Z,3.5,4,\n',
            "left out: 'note'",
        ),
    ],
)
def test_it_reads_like_a_clean_file_and_says_what_it_did(
    tmp_path, capsys, monkeypatch, piece_bytes, text, said
):
    monkeypatch.setattr(csv_cells, "PIECE_BYTES", piece_bytes)
    table = read(tmp_path, text)
    assert list(zip(table["time_ms"] - table["time_ms"][0], table["x"].to_list(), strict=True)) == CLEAN
    assert table["admitted"].all()
    assert said in capsys.readouterr().err


def test_a_row_that_is_left_out_leaves_a_gap_in_its_own_loops_steps(tmp_path):
    table = read(tmp_path, "loop,time_ms,x\n2,20,3\n1,20,3\n2,10,2\n1,10,\n2,0,1\n1,0,1\n")
    assert table.select("loop", "step", "time_ms").rows() == [
        (1, 0, 0),
        (1, 2, 20),
        (2, 0, 0),
        (2, 1, 10),
        (2, 2, 20),
    ]


LINUX = """PING hub (192.0.2.1) 56(84) bytes of data.
64 bytes from 192.0.2.1: icmp_seq=3 ttl=57 time=14.5 ms
64 bytes from 192.0.2.1: icmp_seq=2 ttl=57 time=230 ms
64 bytes from 192.0.2.1: icmp_seq=3 ttl=57 time=19.0 ms (DUP!)
From 192.0.2.9 icmp_seq=4 Destination Host Unreachable

--- hub ping statistics ---
4 packets transmitted, 2 received, +1 duplicates, 50% packet loss, time 600ms
rtt min/avg/max/mdev = 14.500/122.250/230.000/107.750 ms
"""
STAMPED = """PING hub (192.0.2.1) 56(84) bytes of data.
[1700000000.200000] no answer yet for icmp_seq=1
[1700000000.414500] 64 bytes from 192.0.2.1: icmp_seq=3 ttl=57 time=14,5 ms
[1700000000.430000] 64 bytes from 192.0.2.1: icmp_seq=2 ttl=57 time=230 ms
[1700000000.800000] no answer yet for icmp_seq=4
"""
MACOS = """PING hub (192.0.2.1): 56 data bytes
Request timeout for icmp_seq 0
64 bytes from 192.0.2.1: icmp_seq=1 ttl=57 time=230.000 ms
64 bytes from 192.0.2.1: icmp_seq=2 ttl=57 time=14.500 ms
4 packets transmitted, 2 packets received, 50.0% packet loss
"""
TABLE = "Time (s),Latency (ms),frame_bytes\n0,timeout,56\n0.2,230,56\n0.4,14.5,56\n0.6,-1,56\n"


@pytest.mark.parametrize("text", [LINUX, STAMPED, MACOS, TABLE], ids=["linux", "stamped", "macos", "csv"])
def test_a_log_of_round_trips(tmp_path, text):
    table = read(tmp_path, text, ping_interval_ms=200 if text is MACOS else None)
    assert (table["time_ms"] - table["time_ms"][0]).to_list() == pytest.approx([0, 200, 400, 600], abs=0.01)
    assert table["rtt_ms"].to_list() == [None, 230, 14.5, None]
    assert table["delivered"].to_list() == [False, True, True, False]
    assert set(table["frame_bytes"]) == {56}


def test_windows_a_wrapped_counter_and_two_commands_in_a_file(tmp_path, capsys):
    windows = "Pinging hub with 32 bytes of data:\r\nRequest timed out.\r\n"
    windows += "Reply from 192.0.2.1: bytes=32 time=9ms TTL=5\r\n"
    wrapped = "".join(f"64 bytes from 192.0.2.1: seq={seq} ttl=5 time=7 ms\n" for seq in (65535, 1))
    table = read(tmp_path, wrapped + windows)
    assert table.select("run", "time_ms", "rtt_ms").rows() == [
        *[("log.csv/1", 0, 7), ("log.csv/1", 1000, None), ("log.csv/1", 2000, 7)],
        *[("log.csv/2", 0, None), ("log.csv/2", 5000, 9)],
    ]
    assert "--ping-interval-ms" in capsys.readouterr().err


@pytest.mark.parametrize("rows", [3, 30_000])
def test_a_disk_that_takes_no_more_gets_one_line_and_keeps_the_old_table(tmp_path, rows):
    log, out = tmp_path / "log.csv", tmp_path / "out.parquet"
    log.write_text("time_ms,x,admitted\n" + "".join(f"{i},{i**0.5},1\n" for i in range(rows)))
    out.write_text("old")
    words = ("traces", "import", log, "--out", out)
    result = run_gotl(*words, under=("prlimit", "--fsize=500"))
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert result.stderr.startswith(f"gotl: {out}: File too large")
    assert out.read_text() == "old" and set(tmp_path.iterdir()) == {log, out}
