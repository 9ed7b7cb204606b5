"""Many control loops on one radio channel, in virtual time, through the protocol code of the daemons."""
