"""Acquires a permit from Quotakeeper before each call to a provider, and records the outcome."""

from ._client import AsyncClient, Client
from ._errors import Denial, QuotaExhausted, QuotakeeperError, Refused, Unavailable
from ._permit import Permit
from ._plan import Plan, Share

__all__ = [
    "AsyncClient",
    "Client",
    "Denial",
    "Permit",
    "Plan",
    "QuotaExhausted",
    "QuotakeeperError",
    "Refused",
    "Share",
    "Unavailable",
]
