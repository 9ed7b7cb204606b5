"""The trace table, a row for each sample, and the recordings that can be read into it."""
