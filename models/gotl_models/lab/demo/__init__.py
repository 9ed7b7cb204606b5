"""Demonstrations that run real daemon processes on an emulated radio."""
