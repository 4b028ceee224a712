"""Straight-line kernel text for the small Fourier transforms that the passes are made of."""

import math
from collections.abc import Iterable

import numpy as np

from gpubench.packs.mersenne.tables import roots

Value = tuple[str, str]  # expressions for the real and the imaginary part


def source(radices: Iterable[int]) -> str:
    """`forward_N(v)` and `inverse_N(v)` for each N: in place, in natural order, unscaled."""
    return "".join(_function(radix, inverse) for radix in sorted(set(radices)) for inverse in (False, True))


def _function(radix: int, inverse: bool) -> str:
    # Swapping the real and imaginary parts, going in and coming out, inverts a transform.
    real, imaginary = "yx" if inverse else "xy"
    writer = _Writer()
    outputs = writer.transform([writer.name(f"v[{k}].{real}", f"v[{k}].{imaginary}") for k in range(radix)])
    stores = [f"v[{k}].{real} = {re}; v[{k}].{imaginary} = {im};" for k, (re, im) in enumerate(outputs)]
    body = "\n".join(writer.lines + stores)
    return f"DEVICE void {'inverse' if inverse else 'forward'}_{radix}(f64x2 *v) {{\n{body}\n}}\n"


def _root(k: int, n: int) -> tuple[float, float]:
    root = roots(np.array([k]), n)[0]
    return float(root.real), float(root.imag)


class _Writer:
    def __init__(self) -> None:
        self.lines: list[str] = []

    def name(self, real: str, imaginary: str) -> Value:
        number = len(self.lines)
        self.lines.append(f"const f64 re{number} = {real}, im{number} = {imaginary};")
        return f"re{number}", f"im{number}"

    def transform(self, values: list[Value]) -> list[Value]:
        n = len(values)
        if n == 1:
            return values
        prime = next(factor for factor in range(2, n + 1) if n % factor == 0)
        power = math.gcd(n, prime**n)
        if power < n:
            return self._coprime(values, power, n // power)
        return self._halves(values) if prime == 2 else self._odd(values)

    def _coprime(self, values: list[Value], a: int, b: int) -> list[Value]:
        """Good and Thomas: coprime factors need no twiddles between them."""
        inner = [self.transform([values[(i * b + j * a) % (a * b)] for j in range(b)]) for i in range(a)]
        outer = [self.transform([row[j] for row in inner]) for j in range(b)]
        return [outer[k % b][k % a] for k in range(a * b)]

    def _halves(self, values: list[Value]) -> list[Value]:
        n = len(values)
        evens, odds = self.transform(values[::2]), self.transform(values[1::2])
        pairs = [self._butterfly(evens[k], odds[k], *_root(k, n)) for k in range(n // 2)]
        return [pair[side] for side in (0, 1) for pair in pairs]

    def _butterfly(self, a: Value, b: Value, cos: float, sin: float) -> list[Value]:
        """a + wb and a - wb. Taking w's larger part outside makes that six fused operations."""
        if abs(sin) > abs(cos):
            b, cos, sin = (b[1], f"(-{b[0]})"), -sin, cos
        if not sin:
            return [self.name(f"{a[0]} {sign} {b[0]}", f"{a[1]} {sign} {b[1]}") for sign in "+-"]
        b = self.name(f"fma({-sin / cos!r}, {b[1]}, {b[0]})", f"fma({sin / cos!r}, {b[0]}, {b[1]})")
        return [self.name(f"fma({c!r}, {b[0]}, {a[0]})", f"fma({c!r}, {b[1]}, {a[1]})") for c in (cos, -cos)]

    def _odd(self, values: list[Value]) -> list[Value]:
        """Outputs k and n - k share the sums and the differences of inputs j and n - j."""
        n, half = len(values), range(1, len(values) // 2 + 1)
        sums, differences = (
            [self.name(*(f"{values[j][part]} {sign} {values[n - j][part]}" for part in (0, 1))) for j in half]
            for sign in "+-"
        )
        outputs = {0: self.name(*(" + ".join(value[part] for value in (values[0], *sums)) for part in (0, 1)))}
        for k in half:
            cosines, sines = zip(*(_root(j * k, n) for j in half), strict=True)
            even = self._dot(cosines, sums, values[0])
            odd = self._dot(sines, differences, None)
            outputs[k] = self.name(f"{even[0]} - {odd[1]}", f"{even[1]} + {odd[0]}")
            outputs[n - k] = self.name(f"{even[0]} + {odd[1]}", f"{even[1]} - {odd[0]}")
        return [outputs[k] for k in range(n)]

    def _dot(self, factors: Iterable[float], values: list[Value], start: Value | None) -> Value:
        total = start
        for factor, (re, im) in zip(factors, values, strict=True):
            if total:
                total = f"fma({factor!r}, {re}, {total[0]})", f"fma({factor!r}, {im}, {total[1]})"
            else:
                total = f"{factor!r} * {re}", f"{factor!r} * {im}"
        assert total
        return self.name(*total)
