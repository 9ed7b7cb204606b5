"""The trainer service: it stores the fleet's traces, notices changed networks and rolls out models."""
