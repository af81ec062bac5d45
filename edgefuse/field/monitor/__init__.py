"""Whether logged decisions are still as reliable as they claim."""
