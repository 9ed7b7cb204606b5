"""The C runtime that `gotl model export` copies. It is a package so that a wheel carries it."""
