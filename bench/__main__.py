"""`python -m bench [NAME...]` prints Markdown. Run it while nothing else does."""

import importlib
import sys
import tempfile
from pathlib import Path

from edgefuse.profiling.board import detect_board, library_versions

ANSWERS = ("quality", "several_labels", "pretrained", "doorbell", "visits")
SAFEGUARDS = ("health", "rules", "dependent_rows", "drift", "refit", "endurance")
MODELS = ("cheaper", "cheaper_cases", "tuning", "sources", "recordings", "media", "models")
NAMES = (*ANSWERS, *SAFEGUARDS, *MODELS, "decide", "interfaces")

if unknown := set(sys.argv[1:]) - set(NAMES):
    sys.exit(f"no benchmark is named {unknown.pop()!r}; choose from {', '.join(NAMES)}")
board = detect_board()
print(f"{board}, Python {board.python},", ", ".join(map(" ".join, library_versions().items())))
for name in sys.argv[1:] or NAMES:
    with tempfile.TemporaryDirectory() as folder:
        importlib.import_module(f"bench.{name}").run(Path(folder))
