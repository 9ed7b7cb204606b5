"""The bytes on the link: keys, the handshake, frames, and the samples inside them. See docs/wire.md."""
