"""LANES complex numbers, as a vector of real parts and one of imaginary parts."""

from seqx.kernels.cpu.target import inline
from seqx.kernels.cpu.vector import fma, load, load_first, store, store_first


@inline
def load_pair(pointer, gap):
    """The imaginary parts lie `gap` floats after the real ones."""
    return load(pointer), load(pointer + gap)


@inline
def store_pair(pointer, gap, z):
    store(pointer, z[0])
    store(pointer + gap, z[1])


@inline
def load_parts(real, imag, at, count):
    return load_first(real + at, count), load_first(imag + at, count)


@inline
def store_parts(real, imag, at, z, count):
    store_first(real + at, z[0], count)
    store_first(imag + at, z[1], count)


@inline
def plus(a, b):
    return a[0] + b[0], a[1] + b[1]


@inline
def minus(a, b):
    return a[0] - b[0], a[1] - b[1]


@inline
def conjugate(z):
    return z[0], -z[1]


@inline
def turned_back(z):
    """z times -i."""
    return z[1], -z[0]


@inline
def times(a, b):
    return fma(a[0], b[0], -(a[1] * b[1])), fma(a[0], b[1], a[1] * b[0])


@inline
def times_plus(a, b, c):
    return fma(a[0], b[0], fma(-a[1], b[1], c[0])), fma(a[0], b[1], fma(a[1], b[0], c[1]))
