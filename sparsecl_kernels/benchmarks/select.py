"""Picks cases by family or by the words of their labels."""

import re
from collections.abc import Sequence

from .case import Case


def select_cases(
    cases: Sequence[Case], queries: Sequence[str], device_type: str, everything: bool
) -> list[Case]:
    """The device's cases that any query names, in the table's order; with no query, all of them.

    Slow cases need `everything`, or a query that names no quick one.
    """
    available = [case for case in cases if case.device_type == device_type]
    if not available:
        raise ValueError(f"there are no cases for {device_type}")
    families = list(dict.fromkeys(case.family for case in available))
    chosen = []
    for query in queries or [""]:
        if query in families:
            named = [case for case in available if case.family == query]
        else:
            named = [case for case in available if words_of(query) <= words_of(f"{case.family} {case.label}")]
        if not named:
            raise ValueError(
                f"no {device_type} case matches {query!r}: name a family ({', '.join(families)}), "
                "or words of a label from --list --all"
            )
        chosen += [case for case in named if case.quick or everything] or named
    return [case for case in available if case in chosen]


def words_of(text: str) -> set[str]:
    return set(re.findall(r"[^\s,:;()]+", text.lower()))
