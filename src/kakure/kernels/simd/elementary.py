"""Vectorized exp, log, cos and sin, accurate to a few ULPs, and semiring conversions."""

import math
import operator
from collections.abc import Callable

from llvmlite import ir
from numba import types
from numba.extending import overload

from kakure.kernels.compiler import KERNEL_OPTIONS, define_generic, inline_kernel
from kakure.kernels.simd.vector import (
    DOUBLE,
    DOUBLE_VECTOR,
    INT64,
    INT64_VECTOR,
    SUM_PRODUCT_VECTOR,
    CallSite,
    LogSumExp,
    MaxPlus,
    SumProduct,
    Vector,
    VectorType,
    any_lane,
    cast_like,
    maximum,
    primitive,
    reduce_max,
    reduce_sum,
    to_vector,
    where,
)

_LN2 = math.log(2)
_ROUNDING_OFFSET = 1.5 * 2**52  # Adding this rounds to an integer, stored in the low mantissa bits.
_SQRT_HALF_BITS = 0x3FE6A09E667F3BCD
# 1 + x p(x), where p is the Chebyshev fit to (e^x - 1) / x within ln 2 / 2 of 0.
_EXP_SERIES = (
    1.0, 1.0000000000000013, 0.5000000000000001, 0.16666666666615648, 0.041666666666624164,
    0.008333333367311603, 0.0013888888917196719, 0.0001984119064754424, 2.4801521322368692e-05,
    2.7632640675430236e-06, 2.7620075879983367e-07,
)  # fmt: skip
# 2 + y p(y), where p is the Chebyshev fit to (2 atanh(s) / s - 2) / y for y = s^2 up to 0.02944.
_ATANH_SERIES = (
    2.0, 0.666666666666667, 0.3999999999989895, 0.28571428626199113, 0.22222211101879027,
    0.18182891314269, 0.15331654528864494, 0.14617220101703512,
)  # fmt: skip
_COS_SERIES = tuple((-1) ** n / math.factorial(2 * n) for n in range(11))
_SIN_SERIES = tuple((-1) ** n / math.factorial(2 * n + 1) for n in range(11))
_PI_LOW = math.sin(math.pi)  # The rounding error of math.pi.

MIN_EXP_ARGUMENT = -850 * _LN2
"""`exp` clamps finite arguments to this lower bound, so that only -inf maps to 0."""


@primitive(lambda x, coefficients: SUM_PRODUCT_VECTOR)
def evaluate_polynomial(call_site: CallSite, x: ir.Value, coefficients: ir.Value) -> Vector:
    """Compute sum_n coefficients[n] x^n. Even and odd terms are separate to halve the latency."""
    builder = call_site.builder
    terms = [
        call_site.splat(builder.extract_value(coefficients, n))
        for n in range(len(call_site.argument_types[1]))
    ]

    def emit_horner(x: ir.Value, terms: list[ir.Value]) -> ir.Value:
        if len(terms) == 1:
            return terms[0]
        product = builder.fmul(emit_horner(x, terms[1:]), x, flags=("contract",))
        return builder.fadd(product, terms[0], flags=("contract",))

    square = builder.fmul(x, x)
    return emit_horner(x, [emit_horner(square, terms[::2]), emit_horner(square, terms[1::2])])


@primitive(lambda x, biased_exponent: SUM_PRODUCT_VECTOR)
def _scale_by_power_of_two(call_site: CallSite, x: ir.Value, biased_exponent: ir.Value) -> Vector:
    """Compute x 2^n, where `biased_exponent` is n + _ROUNDING_OFFSET."""
    builder = call_site.builder
    exponent = builder.shl(
        builder.bitcast(biased_exponent, INT64_VECTOR), call_site.splat(INT64(52))
    )
    return builder.bitcast(builder.add(builder.bitcast(x, INT64_VECTOR), exponent), DOUBLE_VECTOR)


@primitive(lambda x: SUM_PRODUCT_VECTOR)
def _extract_exponent(call_site: CallSite, x: ir.Value) -> Vector:
    """Return the n for which x / 2^n lies between sqrt(1/2) and sqrt(2)."""
    builder = call_site.builder
    offset = call_site.splat(INT64((1023 << 52) - _SQRT_HALF_BITS))
    biased = builder.lshr(
        builder.add(builder.bitcast(x, INT64_VECTOR), offset), call_site.splat(INT64(52))
    )
    # The integer becomes the low mantissa bits of 2^52, because AVX2 cannot convert an int64.
    bits = builder.or_(biased, call_site.splat(INT64(1075 << 52)))
    return builder.fsub(
        builder.bitcast(bits, DOUBLE_VECTOR), call_site.splat(DOUBLE(2.0**52 + 1023))
    )


@inline_kernel
def exp(x: Vector) -> Vector:
    """Compute e^x for x <= 700. Finite arguments are clamped to `MIN_EXP_ARGUMENT`."""
    clamped = maximum(x, MIN_EXP_ARGUMENT)
    biased_exponent = clamped * (1 / _LN2) + _ROUNDING_OFFSET
    # The rounding error of the remainder is smaller than that of x.
    remainder = clamped - (biased_exponent - _ROUNDING_OFFSET) * _LN2
    return where(
        x > -math.inf,
        _scale_by_power_of_two(evaluate_polynomial(remainder, _EXP_SERIES), biased_exponent),
        0.0,
    )


@inline_kernel
def _split_mantissa(x: Vector) -> tuple[Vector, Vector]:
    """Return (m, n ln 2), where x = m 2^n and m is near 1. `x` must be positive and normal."""
    n = _extract_exponent(x)
    return _scale_by_power_of_two(x, _ROUNDING_OFFSET - n), n * _LN2


@inline_kernel
def evaluate_reduced_log(s: Vector, log_scale: Vector) -> Vector:
    """Compute ln(m 2^n) from s = (m - 1) / (m + 1) and log_scale = n ln 2."""
    return s * evaluate_polynomial(s * s, _ATANH_SERIES) + log_scale


@inline_kernel
def log(x: Vector) -> Vector:
    """Compute ln x for finite x >= 0, as 2 atanh((m - 1) / (m + 1)) + n ln 2 with x = m 2^n."""
    is_subnormal = x < 2.0**-1022
    mantissa, log_scale = _split_mantissa(where(is_subnormal, x * 2.0**64, x))
    result = evaluate_reduced_log(
        (mantissa - 1.0) / (mantissa + 1.0), where(is_subnormal, log_scale - 64 * _LN2, log_scale)
    )
    return where(x > 0.0, result, -math.inf)


@inline_kernel
def reduce_log1p_argument(x: Vector) -> tuple[Vector, Vector]:
    """Return the arguments of `evaluate_reduced_log` for ln(1 + x).

    If n is 0, x replaces m - 1, which avoids the rounding error of 1 + x.
    """
    mantissa, log_scale = _split_mantissa(1.0 + x)
    return where(log_scale == 0.0, x, mantissa - 1.0) / (mantissa + 1.0), log_scale


@inline_kernel
def log1p(x: Vector) -> Vector:
    """Compute ln(1 + x) for finite x > -1."""
    s, log_scale = reduce_log1p_argument(x)
    return evaluate_reduced_log(s, log_scale)


@inline_kernel
def _round_to_integer(x: Vector) -> Vector:
    return (x + _ROUNDING_OFFSET) - _ROUNDING_OFFSET


@inline_kernel
def compute_cos_sin(x: Vector) -> tuple[Vector, Vector]:
    """Return (cos x, sin x) for angles within a few periods of 0."""
    half_periods = _round_to_integer(x * (1 / math.pi))
    remainder = (x - half_periods * math.pi) - half_periods * _PI_LOW
    sign = where(_round_to_integer(0.5 * half_periods) == 0.5 * half_periods, 1.0, -1.0)
    square = remainder * remainder
    cosine = sign * evaluate_polynomial(square, _COS_SERIES)
    sine = sign * remainder * evaluate_polynomial(square, _SIN_SERIES)
    return cosine, sine


def _overload_log_add(a: types.Type, b: types.Type) -> Callable[..., Vector] | None:
    """Return the implementation of `a + b` if both have type Vector[LogSumExp], else None."""

    def add_logs(a: Vector, b: Vector) -> Vector:
        largest = to_vector(maximum(a, b))
        difference = to_vector(where(a > b, b, a)) - largest
        # Log space is used where terms differ by many orders of magnitude, so the smaller term is
        # usually negligible.
        if any_lane(difference > -40.0):
            largest += where(difference > -40.0, log(1.0 + exp(difference)), 0.0)
        return cast_like(a, largest)

    return add_logs if a == b == VectorType(LogSumExp) else None


# With strict=True, Numba would require equal annotations on the overload and its implementation.
for _operator in operator.add, operator.iadd:
    overload(_operator, jit_options=KERNEL_OPTIONS | {"no_cpython_wrapper": True}, strict=False)(
        _overload_log_add
    )


def _dispatch_on_semiring(
    implementations: dict[type, Callable[[Vector], object]],
) -> Callable[[Vector], Vector]:
    """Return a kernel function of one vector that runs `implementations[semiring]`."""

    def dispatch_call(x: Vector) -> Vector:
        raise NotImplementedError("This function can be called only from a Numba kernel.")

    return define_generic(dispatch_call, lambda x: implementations[x.semiring])


def _reduce_logsumexp(x: Vector) -> Vector:
    largest = max(reduce_max(x), -1e308)  # Finite, because -inf - -inf is NaN.
    return cast_like(x, largest + log(to_vector(reduce_sum(exp(to_vector(x) - largest)))))


to_log = _dispatch_on_semiring(
    {
        SumProduct: lambda x: log(x),
        LogSumExp: lambda x: to_vector(x),
        MaxPlus: lambda x: to_vector(x),
    }
)
split_log_factor = _dispatch_on_semiring(
    {
        SumProduct: lambda x: _split_mantissa(x),
        LogSumExp: lambda x: (cast_like(x, 0.0), to_vector(x)),
        MaxPlus: lambda x: (cast_like(x, 0.0), to_vector(x)),
    }
)
"""Return (factor, log_scale) with x = factor * e^log_scale and the factor near 1.

This is much cheaper than computing the full logarithm.
"""

to_probability = _dispatch_on_semiring(
    {SumProduct: lambda x: x, LogSumExp: lambda x: exp(to_vector(x))}
)
reduce_semiring_sum = _dispatch_on_semiring(
    {
        SumProduct: lambda x: to_vector(reduce_sum(x)),
        LogSumExp: _reduce_logsumexp,
        MaxPlus: lambda x: cast_like(x, reduce_max(x)),
    }
)
