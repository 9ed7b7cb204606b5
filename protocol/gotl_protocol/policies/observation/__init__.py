"""What a Q-network sees. Each module turns a `Loop` into inputs, for training and serving alike."""
