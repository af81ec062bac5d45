"""Whether an artifact's numbers can be trusted: scores, lift and rivals."""
