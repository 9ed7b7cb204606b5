"""Frames, keys, the handshake, and the two endpoints that speak them. See docs/wire.md."""
