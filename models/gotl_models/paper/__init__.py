"""GO RL TL as its authors did it: their state, their training and their weights."""
