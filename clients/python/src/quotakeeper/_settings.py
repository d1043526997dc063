"""Parses the connection settings from arguments and environment variables."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path

_ADDRESS_PATTERN = re.compile(r"(?i)(?:(https?)://)?([\w.-]+|\[[0-9a-f:.]+\])(?::(\d{1,5}))?/?")


@dataclass(frozen=True)
class Address:
    target: str
    uses_tls: bool


@dataclass(frozen=True)
class Settings:
    addresses: tuple[Address, ...]
    token: str = field(repr=False)
    ca: bytes | None = field(repr=False)
    timeout: float
    log_dir: Path

    @classmethod
    def from_arguments(
        cls,
        servers: str | Sequence[str] | None,
        token: str | None,
        ca: str | os.PathLike[str] | None,
        timeout: float | timedelta,
        log_dir: str | os.PathLike[str] | None,
    ) -> Settings:
        if servers is None:
            servers = os.environ.get("QUOTAKEEPER_SERVER") or "127.0.0.1:50051"
        if isinstance(servers, str):
            servers = servers.replace(",", " ").split()
        if not servers:
            raise ValueError("`servers` is empty; give a replica's address, as HOST:PORT")
        token = (os.environ.get("QUOTAKEEPER_TOKEN", "") if token is None else token).strip()
        if not re.fullmatch(r"[!-~]*", token):
            raise ValueError("the token must be visible ASCII, with no spaces")
        ca = ca or os.environ.get("QUOTAKEEPER_CA")
        timeout = parse_seconds("timeout", timeout)
        if timeout == 0:
            raise ValueError("timeout must be above 0")
        log_dir = log_dir or os.environ.get("QUOTAKEEPER_LOG_DIR") or "quotakeeper-undelivered"
        return cls(
            addresses=tuple(_parse_address(server, bool(ca)) for server in servers),
            token=token,
            ca=Path(ca).expanduser().read_bytes() if ca else None,
            timeout=timeout,
            log_dir=Path(log_dir).expanduser().absolute(),
        )


def parse_seconds(name: str, value: float | timedelta) -> float:
    seconds = value.total_seconds() if isinstance(value, timedelta) else value
    if not 0 <= seconds < math.inf:
        raise ValueError(f"{name} must be a finite number of seconds, zero or more, not {value}")
    return seconds


def _parse_address(text: str, has_ca: bool) -> Address:
    match = _ADDRESS_PATTERN.fullmatch(text.strip())
    scheme = ((match and match[1]) or "").lower()
    port = (match and match[3]) or {"https": "443", "http": "80"}.get(scheme)
    if not match or not port or int(port) > 65535:
        # The message does not quote `text`, because an invalid URL may contain a password.
        raise ValueError("write each replica's address as HOST:PORT or https://HOST:PORT")
    if has_ca and scheme == "http":
        raise ValueError("a CA file requires TLS, so write the address with https://")
    return Address(f"{match[2]}:{port}", has_ca or scheme == "https")
