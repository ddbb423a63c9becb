"""Edits that lower memory at any batch. A new one is one file here, and its place in `SAVINGS`."""

from __future__ import annotations

from protofit.edit.savings.engine import OffCudnn, OnCudnn
from protofit.edit.savings.fold import Fold
from protofit.edit.savings.freeze_norm import FreezeNorm
from protofit.edit.savings.freeze_to import FreezeTo
from protofit.edit.savings.prefetch import Prefetch
from protofit.edit.savings.relu import ReluInPlace
from protofit.edit.savings.saving import Offer, Saving, Step

SAVINGS: tuple[type[Saving], ...] = (
    Prefetch,
    ReluInPlace,
    OnCudnn,
    OffCudnn,
    FreezeTo,
    FreezeNorm,
    Fold,
)
"""Those that are asked for are made in this order."""
