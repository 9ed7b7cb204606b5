"""The two ends of a link, without I/O: they take samples, frames and the time, and give frames and events."""
