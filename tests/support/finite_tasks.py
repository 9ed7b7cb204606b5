"""A small task given as tables, whose answers can be worked by hand."""

from itertools import product


def guessing_game():
    """Agent 1 sees a three-sided die and agent 2 a coin. Each must be told to name what it sees."""
    states = list(product(range(2), range(3)))
    actions = list(product(range(3), range(2)))
    return {
        "actions": [3, 2],
        "observations": [[die for _, die in states] + [0], [coin for coin, _ in states] + [0]],
        "rewards": [[float(a == (die, coin)) for a in actions] for coin, die in states] + [[0.0] * 6],
        "transitions": [[state, action, 6, 1.0] for state in range(6) for action in range(6)],
        "terminal": [6],
    }


def write_toml(path, values):
    path.write_text("".join(f"{key} = {value}\n" for key, value in values.items()))
    return path
