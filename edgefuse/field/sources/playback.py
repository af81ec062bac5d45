"""Recordings, played together on their own clock."""

from __future__ import annotations

import heapq
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from edgefuse.errors import DataError
from edgefuse.field.sources import capture
from edgefuse.field.sources.recorder import Recorder
from edgefuse.field.sources.site import Site
from edgefuse.field.sources.spec import SourceSpec

_INSTANT_S = 1e-6
_LINGER_S = 1.0  # how long the end of one recording counts beside a longer one


class _Cue(NamedTuple):
    """Something that a recording does, at seconds from its start."""

    time_s: float
    site: Site
    job: Callable[[], None]


class Playback:
    """Opens every recording at once, so that a bad file stops the start with a `DataError`."""

    def __init__(self, sources: list[tuple[Site, str, SourceSpec]], recorder: Recorder) -> None:
        self._recorder = recorder
        self._cues = heapq.merge(*(self._of(*own) for own in sources), key=lambda cue: cue.time_s)
        self._cue = next(self._cues, None)

    @property
    def next_s(self) -> float:
        """When something next happens; infinite once they are over."""
        return math.inf if self._cue is None else self._cue.time_s

    def play(self) -> None:
        """Do all that happens at `next_s`."""
        until_s = self.next_s + _INSTANT_S
        while (cue := self._cue) is not None and cue.time_s <= until_s:
            cue.site.expire()
            with self._recorder:
                cue.job()
            self._cue = next(self._cues, None)

    def _of(self, site: Site, name: str, source: SourceSpec) -> Iterator[_Cue]:
        end_s = None
        try:
            for end_s, item in capture.captured(source, site.chunk_s(name)):
                if source.audio:
                    yield _Cue(end_s, site, partial(site.hear, name, item))
                else:
                    yield _Cue(end_s, site, partial(site.see, name, item, end_s))
        except DataError as error:
            problem = f"source {name!r}: cannot read {source.address}: {error}."
            if end_s is None:
                raise DataError(problem) from None
            yield _Cue(end_s, site, partial(self._recorder.complain, problem))
        if source.audio:  # a moment later, so that the last whole hop gets its own decision
            yield _Cue((end_s or 0) + 2 * _INSTANT_S, site, partial(site.hear, name, None))
        yield _Cue((end_s or 0) + _LINGER_S, site, partial(site.end, name))
