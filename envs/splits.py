"""Splitting tasks that come with no split of their own."""

from zlib import crc32

from .base import SPLITS
from .options import check_choice


def check_split(split: str) -> None:
    check_choice("split", split, SPLITS)


def split_of(name: str) -> str:
    """About 70% train, 15% validation and 15% test. Only the name counts, so adding tasks moves none."""
    percentile = crc32(name.encode()) % 100
    return "train" if percentile < 70 else "validation" if percentile < 85 else "test"


def seed_for(split: str, index: int) -> int:
    """The seed of a split's `index`th generated task. No two splits share one, however large they grow."""
    return index * len(SPLITS) + SPLITS.index(split)
