"""Why a signal is missing from a decision."""

ABSENT = "absent"
UNTRUSTED = "untrusted"  # its quality is 0
OUT_OF_RANGE = "out of range"
NOT_FINITE = "not finite"
NOT_PROBABILITIES = "not probabilities"
UNSEEN = "unseen"  # a category value that fitting never met
EXPIRED = "expired"
TIMEOUT = "timeout"
RESTING = "resting"
SKIPPED = "skipped"
ERROR = "error"  # followed by the cause


def error(cause: object) -> str:
    """Return the reason for a model or a reading function that threw."""
    return f"{ERROR}: {' '.join(str(cause).split())[:300] or type(cause).__name__}"
