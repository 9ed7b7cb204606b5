import pytest

from gotl.links.serial_url import ModemSettings, parse_serial_url
from gotl_protocol.errors import UsageError


@pytest.mark.parametrize(
    ("url", "named"),
    [
        ("serial://dev/ttyUSB0", "absolute path"),
        ("serial:", "absolute path"),
        ("serial:///dev/a%00b", "absolute path"),
        ("serial:///d?baud=9600", "baud"),
        ("serial:///d?baud", "baud"),
        ("serial:///d?channel=27", "channel"),
        ("serial:///d?channel=11&channel=12", "twice"),
        ("serial:///d?pan=0xffff", "pan"),
        ("serial:///d?power=8", "power"),
        ("serial:///d?address=-1", "address"),
        ("serial:///d?peer=one", "peer"),
        ("serial:///d?peer=1", "address"),
        ("serial:///d?speed=115200", "speed"),
        ("serial:///d?retries=4", "retries"),
        ("serial:///d?baud=57600", "radio=modem"),
        ("serial:///d?radio=sik", "bridge or modem"),
        ("serial:///d?rtscts=1", "radio=bridge"),
        ("serial:///d?radio=modem&channel=11", "radio=modem"),
        ("serial:///d?radio=modem&baud=0", "baud"),
        ("serial:///d?radio=modem&max_frame=49", "50 to 1200"),
        ("serial:///d?radio=modem&rtscts=maybe", "0 or 1"),
    ],
)
def test_a_bad_url_names_what_is_wrong(url, named):
    with pytest.raises(UsageError, match=named):
        parse_serial_url(url, 1)


@pytest.mark.parametrize("loop", [0xFFFD, 0xFFFF])
def test_a_loop_id_that_is_no_sensors_address_needs_one(loop):
    with pytest.raises(UsageError, match="address"):
        parse_serial_url("serial:///d", loop)
    assert parse_serial_url("serial:///d?address=4", loop).address == 4


def test_numbers_and_paths_as_people_write_them():
    settings = parse_serial_url("serial:///dev/my%20radio?pan=0XABCD&address=010&power=+3&")
    assert (settings.device, settings.pan, settings.address, settings.power) == (
        "/dev/my radio",
        0xABCD,
        10,
        3,
    )


def test_a_modem_takes_any_rate_and_needs_no_address():
    url = "serial:///d?baud=74880&rtscts=True&radio=Modem&max_frame=50"
    assert parse_serial_url(url, 0xFFFF) == ModemSettings("/d", 74880, 1, 50)
