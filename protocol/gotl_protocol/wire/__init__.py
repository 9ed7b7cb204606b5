"""The bytes on the link: keys, the handshake, frames and samples. See docs/reference/protocol.md."""
