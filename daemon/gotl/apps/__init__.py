"""The UNIX socket, and the lines that apps write and read on it."""
