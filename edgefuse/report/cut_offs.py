"""An artifact's cut-offs, in words."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from edgefuse.artifact import Artifact
from edgefuse.data.dataset import listed

_MOST_CLAUSES = 24


def cut_off_lines(artifact: Artifact) -> Iterator[str]:
    """Yield a line for each site and task. Classes with the same cut-off share a clause."""
    never = "never acts on a yes to {}" if artifact.config.multi_label else "never acts on {}"
    for own in artifact.cut_offs():
        names_by_clause = defaultdict(list)
        for name, p in own["act_from"].items():
            clause = f"acts on {{}} from {100 * p:.5g}%" if p < 1 else never
            names_by_clause[clause].append(name)
        for name, p in own["ask_from"].items():
            level = f"from {100 * p:.3g}%{' in all' if own['together'] else ''}" if p else "always"
            names_by_clause[f"asks rather than miss {{}}, {level}"].append(name)
        clauses = [clause.format(listed(names, 5)) for clause, names in names_by_clause.items()]
        if len(clauses) > _MOST_CLAUSES:
            clauses[_MOST_CLAUSES:] = ["`inspect --json` has the rest"]
        if clauses:
            scope = "".join(f" for the {key} {own[key]!r}" for key in ("site", "task") if own[key])
            yield f"Cut-offs{scope}, with {listed(own['signals'])}: {'; '.join(clauses)}."
