"""Amounts of memory, as people write and read them."""

import math
import numbers
import re
from dataclasses import dataclass
from fractions import Fraction

_AMOUNT = re.compile(r"(\d+\.?\d*|\.\d+)\s*(%|b|bytes?|[kmgt]i?b?)?", re.IGNORECASE | re.ASCII)
_FORMS = 'a count of bytes, a size such as "6GB" or "5.5 GiB", a share such as "80%", or "auto"'
_SURELY_BYTES = 1_000_000


@dataclass(frozen=True)
class Size:
    """A count of bytes, a share of all the memory, or neither for "auto"."""

    count: int | None = None
    share: Fraction | None = None

    def within(self, total: int, automatic: int) -> int:
        if self.count is not None:
            return self.count
        return automatic if self.share is None else int(self.share * total)


AUTO = Size()


def parse(name: str, value: object) -> Size:
    """GB and G are powers of 1,000 and GiB of 1,024, in any letter case."""
    if isinstance(value, bool) or not isinstance(value, str | numbers.Real):
        raise TypeError(f"{name} must be {_FORMS}, not {value!r} ({type(value).__name__})")
    if not isinstance(value, str):
        number = float(value)
        if not math.isfinite(number) or number < 0:
            raise ValueError(f"{name} must be {_FORMS}, not {value!r}")
        if not isinstance(value, numbers.Integral) and 0 < number < 1000:
            raise _ambiguous(name, value, f"{number:g}")
        return Size(int(number))

    text = value.strip()
    if text.lower() == "auto":
        return AUTO
    if re.search(r"\d,\d", text):
        raise ValueError(f"{name}={value!r} is ambiguous: use a point for decimals, and no separator for thousands")
    if not (match := _AMOUNT.fullmatch(text)):
        raise ValueError(f"{name} must be {_FORMS}, not {value!r}")
    amount, unit = Fraction(match[1]), (match[2] or "").lower()
    if unit == "%":
        if amount > 100:
            raise ValueError(f"{name} cannot be more than 100%, as {value!r} is")
        return Size(share=amount / 100)
    if not unit and 0 < amount < _SURELY_BYTES:
        raise _ambiguous(name, value, match[1])
    power = "kmgt".find(unit[0]) + 1 if unit else 0
    return Size(int(amount * (1024 if "i" in unit else 1000) ** power))


def _ambiguous(name: str, value: object, number: str) -> ValueError:
    percent = float(number) * 100 if float(number) <= 1 else float(number)
    share = f', or "{percent:g}%" for a share' if percent <= 100 else ""
    return ValueError(f'{name}={value!r} is ambiguous: give a unit, as in "{number}GB" or "{number}MB"{share}')


def show(count: int, *, at_least: bool = False) -> str:
    """To three digits. With `at_least`, the text stands for no less than the count."""
    power = min((len(str(count)) - 1) // 3, 4)
    if power == 0:
        return f"{count} bytes"
    amount = Fraction(count, 1000**power)
    decimals = max(3 - len(str(int(amount))), 0)
    rounded = (math.ceil if at_least else round)(amount * 10**decimals) / 10**decimals
    return f"{rounded:.{decimals}f} {'kMGT'[power - 1]}B"
