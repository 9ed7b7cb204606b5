"""The two daemons: they join the endpoints of `gotl_protocol.wire` to a link, apps and the clock."""
