"""One direction of a session, as flat state: what is in flight, what may be sent, its price, and the packer."""
