"""What the daemons cost: latency beside their peers, load, recovery and the soak."""
