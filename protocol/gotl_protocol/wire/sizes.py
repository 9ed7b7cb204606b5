"""The sizes of a frame's fixed parts, which the simulator needs as well."""

TAG_BYTES = 8
HEADER_BYTES = 7
FRAME_BYTES = HEADER_BYTES + TAG_BYTES
"""Of a frame with nothing in it."""
REPORT_BYTES = 11
MAX_FRAME_BYTES = 1200
MIN_FRAME_BYTES = 50
"""The least that a link may set as its largest frame."""
