"""What both ends of the app socket must agree on."""

MAX_LINE_BYTES = 64 * 2**10
