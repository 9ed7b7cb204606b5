"""What the daemons record and count of each sample."""
