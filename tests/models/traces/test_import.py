import pytest

from gotl_models.traces.sources import read_sources
from gotl_models.traces.table import read_table
from gotl_protocol.errors import GotlError
from support.daemons import run_gotl

# Dropped; ACKed; delivered with its ACK too late; lost, with a leftover of the run before in its place.
RECORDING = {
    "states": "0.5, -1.5, 2.0, 100000, ",
    "controls": "-0.0, 0.25, 1.0, -2.0, ",
    "rtts": "0.0, 15.5, -1.0, -1.0, ",
    "delays": "0.0, 1.0, 7.0, -4990.0, ",
}


def record(folder, loop=1, series="", **changed):
    folder.mkdir(parents=True, exist_ok=True)
    for kind, text in (RECORDING | changed).items():
        if text is not None:
            (folder / f"{series}{kind}{loop}_4.txt").write_text(text)
    return folder


def from_csv(tmp_path, text):
    path = tmp_path / "log.csv"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_sources([path])


def test_the_command_reads_the_authors_files(tmp_path):
    out = tmp_path / "out.parquet"
    result = run_gotl("traces", "import", record(tmp_path / "a"), "--out", out)
    assert "3 sent, 2 delivered, 1 ACKed" in result.stdout
    assert read_table(out).select(
        "time_ms", "x", "u", "admitted", "delivered", "delay_steps", "rtt_ms"
    ).rows() == [
        (0.0, [0.5], [0.0], False, False, None, None),
        (10.0, [-1.5], [0.25], True, True, 1, 15.5),
        (20.0, [2.0], [1.0], True, True, 7, None),
        (30.0, [1e5], [-2.0], True, False, None, None),
    ]


def test_the_command_does_not_write_over_a_recording(tmp_path):
    states = record(tmp_path) / "states1_4.txt"
    assert run_gotl("traces", "import", tmp_path, "--out", states).returncode == 2
    assert states.read_text() == RECORDING["states"]


def test_loops_share_a_run_and_folders_do_not(tmp_path):
    for loop in (1, 2):
        record(tmp_path / "old/pid/2_loop", loop, series="1")
    record(tmp_path / "new/pid/2_loop", series="1")
    table = read_sources([tmp_path, tmp_path / "old"])
    assert table.group_by("run", "loop", maintain_order=True).len().rows() == [
        ("new/pid/2_loop/1-4", 1, 4),
        ("old/pid/2_loop/1-4", 1, 4),
        ("old/pid/2_loop/1-4", 2, 4),
    ]


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"states": None}, "states1_4.txt is missing"),
        ({"rtts": "0.0, 15.5, "}, "rtts1_4.txt has 2 values"),
        ({"delays": "0, 1, oops, 0"}, "delays1_4.txt should be a list of numbers.*oops"),
        ({"states": ""}, "states1_4.txt is empty"),
        (dict.fromkeys(RECORDING), "holds no CSV file"),
    ],
)
def test_a_damaged_recording_is_named(tmp_path, changed, message):
    with pytest.raises(GotlError, match=message):
        read_sources([record(tmp_path, **changed)])


@pytest.mark.parametrize(
    "text",
    [
        'time_ms,x,admitted,rtt_ms\n0,"[1.5, -2]",true,15.5\n1010,"[1234.5,4]",false,\n',
        "time_ms,x1,x0,admitted,rtt_ms\n0,-2,1.5,1,15.5\n1010,4,1234.5,0,NaN",
        "\ufeffRig 3, Monday\r\n\r\nTime (ms);X[0];X[1];Admitted;RTT ms\r\n0;1,5;-2;YES;15,5\r\n;;;;\r\n"
        "1.010;1.234,5;4;no;\r\n",
        "time_ms;x;admitted;rtt_ms\n0;[1.5, -2];1;15,5\n1010;[1234.5, 4];0;\n",
        "time_ms\tx\tadmitted\trtt_ms\tnote\n0\t[ 1.5 -2. ]\tT\t15.5\thi\n\n1,010\t1234.5 4\tF\t\t\n",
    ],
)
def test_csv_reads_the_same_however_it_was_saved(tmp_path, text):
    assert from_csv(tmp_path, text).select(
        "run", "loop", "step", "time_ms", "x", "admitted", "rtt_ms"
    ).rows() == [
        ("log.csv", 1, 0, 0.0, [1.5, -2.0], True, 15.5),
        ("log.csv", 1, 1, 1010.0, [1234.5, 4.0], False, None),
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x,admitted\n1,1\n", "no column time_ms"),
        ("time_ms,x,admitted\n", "no samples"),
        ("time_ms,x,X,admitted\n0,1,1,1\n", "two columns named x"),
        ("title\ntime_ms,x,admitted\n0,1,1\n\n10,oops,1\n", "line 5: x 'oops'"),
        ("time_ms,x,admitted\n0,(1.5),1\n", "line 2: x"),
        ("time_ms,x,admitted\n0,,1\n", "every row has a reading that is empty"),
        ("time,x\n0,1\n10,2\n", "name it time_ms or time_s"),
        ("time,x\n46095.41666,1\n46095.41667,2\n", "may be in any unit"),
        ("time_s,rtt\n0,0.02\n1,0.03\n", "name it rtt_ms or rtt_s"),
        ("time_ms,x\ns,m\n0,1\n", "contradicts"),
        ("time_ms,x\n0,1\nnoon,2\n20,3\n", "line 3: time_ms 'noon'"),
        ("time,x\n01/02/2024 10:00,1\n", "line 2: time_ms .* is neither a number nor a time"),
        ("time_ms,x\n" + "".join(f"{i % 50},1\n" for i in range(100)), "line 52: .* its own run"),
        ("time_ms,x,admitted\n0,1,maybe\n", "not true or false"),
        ("time_ms,x,admitted\n0,1,0,1\n", "beyond the last column"),
        ("step,time_ms,x,admitted\n0.5,0,1,1\n", "not a whole number"),
        ("time_ms;x;admitted\n0;1,234;1\n", "may be a decimal or thousands"),
        ("time_ms;x;admitted\n0;1,5;1\n10;2.5;1\n", "another decimal mark"),
        ("time_ms;x;admitted\n0,5;[1,5];1\n", "may hold decimals or items"),
        ('time_ms,x,admitted\n0,"1,1\n10,2,1\n', "log.csv"),
        ("time_ms,x,admitted\n0,1,1\n".encode("utf-16"), "not UTF-8"),
    ],
)
def test_csv_that_is_wrong_or_ambiguous_is_refused(tmp_path, text, message):
    with pytest.raises(GotlError, match=message):
        from_csv(tmp_path, text)
