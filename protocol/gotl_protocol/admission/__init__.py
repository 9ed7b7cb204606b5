"""One loop at the sending end: its signal, its guard and its waiting slot, as flat state."""
