"""Compute discrete Fourier transforms in O(n log n), as a few products with small matrices.

A signal has the axes (row, point, part). The last has a real part, and may have an imaginary one.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from mixr.dtypes import DType
from mixr.frontend.builder.products import matmul
from mixr.frontend.builder.tensors import Tensor, arange

MAX_RADIX = 64
"""A transform of up to this many points is one product."""


def transform(x: Tensor, sign: int, kept: int) -> Tensor:
    """Return the first `kept` sums of x[j] * exp(sign * 2 pi i j k / n), as complex numbers."""
    rows, n, _ = x.shape
    if n <= MAX_RADIX:
        return _transform_directly(x, sign, kept)
    radix = _choose_radix(n)
    if radix == 1:
        return _transform_by_convolution(x, sign, kept)
    # This is one step of Cooley and Tukey's method, for the points j = rest * j1 + j2.
    rest = n // radix
    by_rest = x.reshape(rows, radix, rest, x.shape[2]).transpose(0, 2, 1, 3)
    first = _transform_directly(by_rest.reshape(rows * rest, radix, x.shape[2]), sign, radix)
    twiddles = _list_roots(np.outer(arange(rest), arange(radix)), n, sign)
    turned = _multiply(first.reshape(rows, rest, radix, 2), twiddles).transpose(0, 2, 1, 3)
    needed = -(-kept // radix)
    second = transform(turned.reshape(rows * radix, rest, 2), sign, needed)
    in_order = second.reshape(rows, radix, needed, 2).transpose(0, 2, 1, 3)
    return in_order.reshape(rows, needed * radix, 2).take_run(1, 0, kept)


def invert_half_spectrum(x: Tensor, n: int) -> Tensor:
    """Return the n real points whose spectrum starts with `x`. The rest of it mirrors that."""
    x, half = resize_signal(x, n // 2 + 1), arange(n // 2 + 1)
    is_own_mirror = (half == 0) | (2 * half == n)
    doubled = x * (np.where(is_own_mirror, 1, 2) / n)[:, None]
    return transform(resize_signal(doubled, n), 1, n).take_run(2, 0, 1)


def resize_signal(x: Tensor, n: int) -> Tensor:
    """Cut a signal to n points, or pad it with zeros."""
    if n <= x.shape[1]:
        return x.take_run(1, 0, n)
    return x.op("pad", 0, pads=[0, 0, 0, 0, n - x.shape[1], 0])


def _choose_radix(n: int) -> int:
    """Return the factor that best shares n among the fewest steps, or 1 if it has no small one."""
    steps = next(k for k in range(2, 64) if MAX_RADIX**k >= n)
    factors = [r for r in range(2, MAX_RADIX + 1) if n % r == 0]
    return min(factors, key=lambda r: abs(np.log(r**steps / n)), default=1)


def _list_roots(powers: NDArray[Any], n: int, sign: int) -> NDArray[np.complex128]:
    """Return these powers of the n-th root of unity. Those on an axis are exact."""
    powers = powers % n
    roots = np.exp(sign * 2j * np.pi * powers / n)
    return np.where(4 * powers % n == 0, np.round(roots), roots)


def _tilt(roots: NDArray[np.complex128], dtype: DType) -> NDArray[np.complex128]:
    """Turn the real roots clockwise, by far less than a rounding error, and 1 a little less than -1.

    PyTorch exports a phase as Atan(imaginary / real), plus pi if the imaginary part is above 0. With
    exact zeros, a negative real bin would have -pi where PyTorch has pi, and an empty bin a NaN.
    """
    step = float(np.finfo(dtype.numpy).eps)
    return np.where(roots.imag == 0, roots + 1j * step**1.5 * (4 * step - roots.real), roots)


def _transform_directly(x: Tensor, sign: int, kept: int) -> Tensor:
    rows, n, parts = x.shape
    roots = _tilt(_list_roots(np.outer(arange(n), arange(kept)), n, sign), x.dtype)
    by_part = np.stack([roots, 1j * roots][:parts], axis=1)
    matrix = np.stack([by_part.real, by_part.imag], axis=-1).reshape(n * parts, 2 * kept)
    return matmul(x.reshape(rows, n * parts), x.like(matrix)).reshape(rows, kept, 2)


def _multiply(x: Tensor, factors: NDArray[np.complex128]) -> Tensor:
    """Multiply a signal by complex constants."""
    real, parts = x.take_run(x.rank - 1, 0, 1), x.shape[-1]
    product = real * np.stack([factors.real, factors.imag], axis=-1)
    if parts == 1:
        return product
    return product + x.take_run(x.rank - 1, 1, 1) * np.stack([-factors.imag, factors.real], axis=-1)


def _transform_by_convolution(x: Tensor, sign: int, kept: int) -> Tensor:
    """Use Bluestein's method, which takes any length to transforms of a power of two."""
    n = x.shape[1]
    padded = 1 << (2 * n - 2).bit_length()
    chirp = _list_roots(arange(n) ** 2, 2 * n, sign)
    response = np.zeros(padded, complex)
    response[:n], response[padded - n + 1 :] = chirp.conj(), chirp[:0:-1].conj()
    spectrum = transform(resize_signal(_multiply(x, chirp), padded), -1, padded)
    filtered = _multiply(spectrum, np.fft.fft(response) / padded)
    return _multiply(transform(filtered, 1, kept), chirp[:kept])
