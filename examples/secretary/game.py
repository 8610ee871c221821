"""TextArena's secretary problem: two values come one after the other, and the higher wins."""

import textarena


def make():
    return textarena.make("Secretary-v0-raw", N=2)
