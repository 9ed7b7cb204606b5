"""The status request, under the name by which the daemons and commands import it."""

from gotl.client.status import STATUS_VERSION, connect, explain_socket_error, fetch_status

__all__ = ["STATUS_VERSION", "connect", "explain_socket_error", "fetch_status"]
