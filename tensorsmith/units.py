"""Quantities as people read them."""


def format_bytes(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} TiB"


def format_figure(value: float) -> str:
    """With more digits close to 1, where cosines and their limits lie."""
    return f"{value:.{3 if abs(value) < 0.1 else 9 if 0.9999 < value < 1 else 6}g}"


def format_ms(milliseconds: float) -> str:
    return f"{milliseconds:.0f} ms" if milliseconds >= 100 else f"{milliseconds:.3g} ms"
