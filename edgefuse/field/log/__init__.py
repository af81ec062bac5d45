"""The audit log: writing decisions, recording outcomes, and reading both back."""

from edgefuse.field.log.writer import AuditLog

__all__ = ["AuditLog"]
