"""The sites that one loop decides for."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from edgefuse.errors import DataError, choices
from edgefuse.field.sources.site import Site
from edgefuse.field.sources.spec import SiteSpec
from edgefuse.limits import MAX_SITES
from edgefuse.runtime.latest import DEFAULT_MAX_AGE_S


class Sites:
    """Those of the sources file. With no such file, a message may name any site.

    Each has the readings that named it and those that named none, and never another's.

    Attributes
    ----------
    listed : those of the file, or else the loop's own
    common : those that take a reading which names no site. Any other borrows from them
    """

    def __init__(self, specs: dict[str, SiteSpec], make: Callable[[str, SiteSpec], Site]) -> None:
        self._make = make
        self._named: dict[str, Site] = {}
        self.listed = self.common = [make(name, spec) for name, spec in specs.items()]
        first = self.listed[0]
        if first.name and not first.spec.sources:  # what names it is not for others to borrow
            self.common = [make("", SiteSpec())]
            first.readings.common = self.common[0].readings

    def __iter__(self) -> Iterator[Site]:
        return iter({*self.listed, *self.common, *self._named.values()})

    def find(self, name: str | None) -> Site:
        """Return the site that a message names; for none, the only one that is listed."""
        listed = self.listed
        named = self._named
        for site in listed:
            if site.name == name or (len(listed) == 1 and not name):
                return site
        first = listed[0]
        if not name or first.spec.sources:
            valid = choices(name, [site.name for site in listed if site.name])
            raise DataError(f"name a site of the sources file, or the one of --site. {valid}")
        site = named.pop(name) if name in named else self._make(name, SiteSpec())
        named[name] = site  # at the end, as the one last heard from
        site.readings.common = self.common[0].readings
        site.named_s = site.clock()
        if not first.name:  # while only one is named, the other messages are from that site
            first.readings.common = site.readings if len(named) == 1 else None
        if len(named) > MAX_SITES:
            del named[next(iter(named))]  # the one that has been silent for longest
        return site

    def turns(self, is_tick: bool | None) -> list[tuple[Site, bool]]:
        """Return sites, and whether each is to decide. `is_tick` is None if there is no period."""
        named = self._named.values()
        if is_tick is None:
            return [(site, site.is_due) for site in [*self.listed, *named]]
        heard = [site for site in named if site.clock() - site.named_s < DEFAULT_MAX_AGE_S]
        own = [site for site in self.listed if site.name or not heard]
        return [(site, is_tick) for site in own + heard]
