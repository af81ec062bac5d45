"""The places that one loop decides for."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from edgefuse.errors import DataError, choices
from edgefuse.field.sources.site import Site
from edgefuse.field.sources.spec import SiteSpec
from edgefuse.limits import MAX_SITES


class Sites:
    """Those of the sources file. With no such file, a message may name any site.

    Such a site has the readings that named it and those that named none, and never another's.
    """

    def __init__(self, specs: dict[str, SiteSpec], make: Callable[[str, SiteSpec], Site]) -> None:
        self.listed, self._make = [make(name, spec) for name, spec in specs.items()], make
        self._named: dict[str, Site] = {}  # the one last heard from is last

    def __iter__(self) -> Iterator[Site]:
        return iter((*self.listed, *self._named.values()))

    def find(self, name: str | None) -> Site:
        """Return the site that takes the readings of a message."""
        first, is_alone = self.listed[0], len(self.listed) == 1
        for site in self.listed:
            if site.name == name or (is_alone and not name):
                return site
        if not name or first.spec.sources:
            valid = choices(name, [site.name for site in self.listed if site.name])
            raise DataError(f"name a site of the sources file, or the one of --site. {valid}")
        site = self._named.pop(name) if name in self._named else self._make(name, SiteSpec())
        self._named[name] = site
        # While only one is named, it is the place that the other messages are from.
        site.common, first.common = first, site if len(self._named) == 1 else None
        if len(self._named) > MAX_SITES:
            del self._named[next(iter(self._named))]
        return site

    def turns(self, is_tick: bool | None) -> list[tuple[Site, bool]]:
        """Return sites, and whether each is to decide. `is_tick` is None if there is no period."""
        if is_tick is None:
            return [(site, site.is_due) for site in self if site.is_due or site.spec.sources]
        heard = [site for site in self._named.values() if is_tick and site.is_active]
        return [(site, is_tick) for site in heard or self.listed]
