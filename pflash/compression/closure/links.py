"""One piece of text's need of another."""

import math
from enum import IntEnum
from typing import NamedTuple

from pflash.prompt.prompt import Span

SURE = math.inf


class Rank(IntEnum):
    """Why text is kept, which says how far its own needs are followed."""

    SHOWN = 0  # not at all. A heading does not bring its section
    GUESSED = 1  # as guesses
    ASIDE = 2  # a definition or an amendment. Its terms are defined, and what else it names is a strong guess
    NEEDED = 3
    EVIDENCE = 4  # also brings its neighbours, and the section that it heads


class Purse(IntEnum):
    """The allowance that pays for a link which is not sure."""

    DISTANT = 0  # sure in itself, but one of very many that the evidence leads to
    NAMES = 1
    STRUCTURE = 2
    WORDS = 3  # of the request


class Link(NamedTuple):
    span: Span
    reason: str
    strength: float = SURE  # of a guess. From 0 on it is about as likely to be needed as not
    rank: Rank = Rank.NEEDED
    purse: Purse = Purse.STRUCTURE
    lead: float = 0  # how directly the evidence leads here. Each fork in two takes 1 off
