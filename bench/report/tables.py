"""Markdown tables, and the numbers in them."""

from collections.abc import Sequence

MISSING = "n/a"


def table(header: Sequence[str], lines: Sequence[Sequence[str]]) -> str:
    """Empty if there are no lines."""
    rule = ["---"] + ["---:"] * (len(header) - 1)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, rule, *lines)) if lines else ""


def captioned(text: str, caption: str) -> str:
    """Empty if the text is."""
    return text and f"{text}\n\n{caption}"


def time(us: float | None) -> str:
    return MISSING if us is None else f"{us:.1f}" if us < 100 else f"{us:.0f}"


def ratio(value: float | None) -> str:
    return MISSING if value is None else f"{value:.2f}"


def quotient(dividend: float | None, divisor: float | None) -> str:
    return ratio(None if dividend is None or divisor is None else dividend / divisor)


def error(value: float | None) -> str:
    return MISSING if value is None else f"{value:.1e}".replace("e-0", "e-")
