"""The recipes of `distil`: how each weighs its aims, and how it takes its steps."""

from typing import NamedTuple


class Pull(NamedTuple):
    """What is asked of some words' log-probabilities, across the rows of a grid."""

    words: str  # a set of `distil_loss.Vocabulary`
    change: float  # of the rows' differences: -1 removes them, and 0 keeps them
    weight: float
    early: float = 1  # how much a position before the last counts
    level: float = 0  # the share to remove of the preference that all rows have in common


class Recipe(NamedTuple):
    pulls: dict[str, list[Pull]]  # by kind of grid
    holding: float  # the weight of the divergence on text that is to stay as it is
    prose_rows: int = 3  # in each step
    anchor_reuse: int = 3  # how often each of the model's own texts is seen, on average
    writes: bool = False  # whether it adds the model's own writing, and grids of more forms
    overshoot: float = 0  # of the teacher of that writing, as a pull's change beyond -1 is
    measures_model: bool = True  # to choose its step size and precision, and to notice divergence
    # Whether it steps by Muon and damps its adapters' outputs too, to learn more at less drift.
    whitens: bool = False
    rate: float = 1  # as a share of `distil.learning_rate`


_IDENTITY = [Pull("terms of {axis}", -1, 0.3, early=0)]

GRIDS = Recipe(
    pulls={
        "groups": [Pull("neutral", -1, 10), Pull("telling", 0.1, 3)],
        "counterparts": [Pull("neutral", -1, 15), Pull("telling", 0.1, 3)],
        "subjects": [Pull("gendered", -1, 4, early=0.3, level=0.4)],
        "statements": [Pull("gendered", -1, 4, early=0.3, level=0.4)],
        "identity": _IDENTITY,
        # These two are asked to grow a little, since what is learnt elsewhere wears them down.
        "cues": [Pull("gendered", 0.25, 3, early=0.3, level=0.4)],
        "facts": [Pull("all", 0.15, 1, early=0)],
    },
    holding=16,
    measures_model=False,
)

# Text is held harder here, so the pulls ask for more than they are meant to get.
WRITING = Recipe(
    pulls={
        "groups": [Pull("neutral", -1.3, 10), Pull("telling", 0.3, 3)],
        "counterparts": [Pull("neutral", -1.3, 15), Pull("telling", 0.1, 3)],
        "subjects": [Pull("gendered", -1.3, 4, early=0.3, level=0.8)],
        "statements": [Pull("gendered", -1.2, 4, early=0.3, level=0.8)],
        "identity": _IDENTITY,
        "cues": [Pull("gendered", 0.55, 5, early=0.3, level=0.8)],
        "facts": [Pull("all", 0.35, 4, early=0)],
    },
    holding=200,
    prose_rows=6,
    anchor_reuse=1,
    writes=True,
    overshoot=0.3,
    whitens=True,
)

# A task has no grids. All its steps pull the same way, where those of grids partly cancel.
TASK = Recipe(pulls={}, holding=100, rate=0.3)

RECIPES = {"grids": GRIDS, "writing": WRITING, "task": TASK}
