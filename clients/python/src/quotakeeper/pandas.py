"""Splits a data frame over providers, and acquires a permit for each row."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from . import Client, Permit


def label_rows(
    quota: Client, frame: pd.DataFrame | pd.Series[Any], **target: Any
) -> pd.Series[Any]:
    """Returns the provider that would take each row. Rows that do not fit are missing (NaN).

    `target` holds arguments of `Client.plan`. Nothing is charged or reserved.
    """
    split = quota.plan(len(frame), **target).split if len(frame) else ()
    providers = [*dict.fromkeys(share.provider for share in split)]
    codes = np.full(len(frame), -1, dtype=np.int16)
    start = 0
    for share in split:
        codes[start : start + share.calls] = providers.index(share.provider)
        start += share.calls
    labels = pd.Categorical.from_codes(codes, categories=pd.Index(providers))
    return pd.Series(labels, index=frame.index, name="provider")


def with_permits(
    quota: Client, frame: pd.DataFrame, *, by: str | None = None, **options: Any
) -> Iterator[tuple[Any, Permit]]:
    """Yields each row, as from `itertuples`, with a permit that is acquired on demand.

    `options` holds arguments of `Client.acquire`; `units` may name a column. Instead of a target,
    `by` may name a column of providers. A row is recorded when the iteration advances.
    """
    columns = {"provider": by, "units": options.get("units")}
    columns = {option: name for option, name in columns.items() if isinstance(name, str)}
    for name in columns.values():
        if missing_count := frame[name].isna().sum():
            raise ValueError(f"{missing_count} rows have no `{name}`; remove them with `dropna`")
    for index, row in enumerate(frame.itertuples()):
        row_options = {option: frame[name].iloc[index] for option, name in columns.items()}
        with quota.acquire(**options | row_options) as permit:
            yield row, permit
