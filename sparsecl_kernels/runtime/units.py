"""Times, sizes and ratios as people read them."""


def format_seconds(seconds: float) -> str:
    return _scaled(seconds * 1e6, ("us", "ms", "s"))


def format_bytes(count: float) -> str:
    return f"{count:.0f} B" if count < 1000 else _scaled(count / 1000, ("kB", "MB", "GB"))


def format_number(value: float) -> str:
    """About three figures, and never an exponent."""
    return f"{value:.{(value < 9.995) + (value < 99.95)}f}"


def _scaled(value: float, units: tuple[str, ...]) -> str:
    for unit in units[:-1]:
        if value < 999.5:
            return f"{format_number(value)} {unit}"
        value /= 1000
    return f"{format_number(value)} {units[-1]}"
