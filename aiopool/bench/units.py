"""Figures as people read them."""

_SCALES = {
    "s": ((1.0, "s"), (1e-3, "ms"), (1e-6, "µs"), (1e-9, "ns")),
    "B": ((1e9, "GB"), (1e6, "MB"), (1e3, "kB"), (1.0, "B")),
}


def quantity(value: float, unit: str) -> str:
    """Format ``value`` to three significant digits. Seconds ("s") and bytes ("B") get a prefix."""
    value = float(f"{value:.3g}")
    if unit in _SCALES:
        scales = _SCALES[unit]
        scale, name = next((step for step in scales if abs(value) >= step[0]), scales[-1] if value else (1.0, unit))
        value, unit = value / scale, name
    digits = f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return f"{digits}{unit}" if unit in ("", "x", "%", "/s") else f"{digits} {unit}"
