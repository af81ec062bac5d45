"""Recordings, played together on their own clock."""

from __future__ import annotations

import heapq
import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import starmap
from typing import Any

from edgefuse.errors import DataError
from edgefuse.field.sources import capture
from edgefuse.field.sources.site import Site
from edgefuse.field.sources.spec import SourceSpec

_INSTANT_S = 1e-6
_LINGER_S = 1.0  # how long the end of one recording counts beside a longer one


# Seconds from the start, and what a recording then does at a site.
_Cue = tuple[float, Site, Callable[[], None]]


class Playback:
    """Opens every recording at once, so that a bad file stops the start with a `DataError`.

    Attributes
    ----------
    next_s : when something next happens; infinite once they are over
    """

    def __init__(self, sources: list[tuple[Site, str, SourceSpec]]) -> None:
        self._cues = heapq.merge(*starmap(_cues, sources), key=lambda cue: cue[0])
        self._advance()

    def play(self) -> None:
        """Do all that happens at `next_s`."""
        until_s = self.next_s + _INSTANT_S
        while self.next_s <= until_s:
            site, job = self._next
            site.tend_visit()
            with site.recorder:
                job()
            self._advance()

    def _advance(self) -> None:
        self.next_s: float
        self._next: list[Any]
        self.next_s, *self._next = next(self._cues, [math.inf])


def _cues(site: Site, name: str, source: SourceSpec) -> Iterator[_Cue]:
    end_s = None
    try:
        for end_s, item in capture.captured(source, site.chunk_s(name)):
            if source.audio:
                yield end_s, site, partial(site.hear, name, item)
            else:
                yield end_s, site, partial(site.see, name, item, end_s)
    except DataError as error:
        problem = f"source {name!r}: cannot read {source.address}: {error}."
        if end_s is None:
            raise DataError(problem) from None
        yield end_s, site, partial(site.recorder.complain, problem)
    end_s = end_s or 0
    if source.audio:  # a moment later, so that the last whole hop gets its own decision
        yield end_s + 2 * _INSTANT_S, site, partial(site.hear, name, None)
    yield end_s + _LINGER_S, site, partial(site.end, name)
