// Transcendental functions. The common float32 ones are inline; the rest, and all of float64, call libm lane by lane.
//
//     worst error in ulp     exp   exp2  expm1  log   log1p  tanh  erf   sin   cos
//     with FMA               0.90  0.88  1.53   0.96  0.96   2.50  1.84  1.55  1.54
//     without                1.17  1.08  1.66   1.07  1.08   2.50  2.16  libm  libm
//
// Measured against float64 on every float from 2^-12 up to where the function saturates (256 for the logarithms,
// 65536 for sin and cos), and on one in a thousand of the rest.
//
// Each polynomial is a weighted minimax fit on the interval named beside it, rounded one coefficient at a time.
#pragma once

#include "vector.h"

namespace gk {
namespace detail {

#if defined(GK_AVX2) || defined(GK_NEON)
constexpr bool has_fma = true;
#else
constexpr bool has_fma = false;
#endif

constexpr f32 infinity = __builtin_inff();
constexpr f32 log2_e = 1.44269504f;
constexpr f32 ln2 = 0.693147181f;

// a * b + c, fused where that is quick.
template <class V> GK_INLINE V mad(V a, V b, V c) {
    if constexpr (has_fma) return fma(a, b, c);
    else return a * b + c;
}

// Coefficients go from the constant term up.
template <class V, class... Higher> GK_INLINE V polynomial(V x, f32 constant, Higher... higher) {
    if constexpr (sizeof...(higher) == 0) return all<V>(constant);
    else return mad(polynomial(x, higher...), x, all<V>(constant));
}

// Adding this rounds to an integer n, and leaves n + 127, the exponent field of 2^n, in the low bits.
constexpr f32 rounder = 0x1.8p23f + 127;

template <class V> GK_INLINE V power_of_two(V rounded) { return (V)((Unsigned<V>)rounded << 23); }

// x * 2^n for an integer n in -252..254, rounded once.
template <class V> GK_INLINE V scale(V x, V n) {
#ifdef GK_AVX512
    V result;
    asm("vscalefps %2, %1, %0" : "=v"(result) : "v"(x), "v"(n));
    return result;
#else
    V half = mad(n, all<V>(0.5f), all<V>(rounder));
    return x * power_of_two(half) * power_of_two(n - (half - rounder) + rounder);
#endif
}

// x - n * ln 2. The first product is exact.
template <class V> GK_INLINE V subtract_ln2s(V x, V n) {
    return mad(n, all<V>(-1.42860677e-6f), mad(n, all<V>(-0.693145752f), x));
}

// For |r| <= ln 2 / 2, as is the next.
template <class V> GK_INLINE V expm1_near_zero(V r) {
    return mad(r * r, polynomial(r, 0.49999997f, 0.16666546f, 0.041667435f, 0.008366265f, 0.0013870675f), r);
}

template <class V> GK_INLINE V exp_near_zero(V r) {
    return polynomial(r, 1.0f, 1.0f, 0.49999994f, 0.16666521f, 0.04166827f, 0.00836868f, 0.0013820437f);
}

template <class V> GK_INLINE V exp(V x) {
    // Underflow takes a processor's slow path, and a masked softmax is half made of it.
    auto vanishes = x < all<V>(-104.0f);
    x = vanishes ? all<V>(0.0f) : at_most(x, all<V>(89.0f));
    V n = mad(x, all<V>(log2_e), all<V>(rounder)) - rounder;
    return vanishes ? all<V>(0.0f) : scale(exp_near_zero(subtract_ln2s(x, n)), n);
}

// Beside 1, a tiny power need not underflow, so one factor scales it. That saves a third of the time.
template <class V> GK_INLINE V one_plus_exp(V x) {
    x = at_most(at_least(x, all<V>(-80.0f)), all<V>(89.0f));
    V rounded = mad(x, all<V>(log2_e), all<V>(rounder - 1));
    V r = subtract_ln2s(x, rounded - (rounder - 1));
    V twice = polynomial(r, 2.0f, 2.0f, 2 * 0.49999994f, 2 * 0.16666521f, 2 * 0.04166827f, 2 * 0.00836868f,
                         2 * 0.0013820437f);
    return mad(twice, power_of_two(rounded), all<V>(1.0f));  // 2^n itself can overflow where the result does not
}

template <class V> GK_INLINE V exp2(V x) {
    x = at_most(at_least(x, all<V>(-152.0f)), all<V>(129.0f));
    V n = x + rounder - rounder;
    V r = x - n;  // |r| <= 1 / 2
    V power = polynomial(r, 1.0f, 0.6931472f, 0.24022648f, 0.0555036f, 0.009618506f, 0.0013390806f, 0.00015326461f);
    return scale(power, n);
}

template <class V> GK_INLINE V expm1(V x) {
    V bounded = at_most(at_least(x, all<V>(-20.0f)), all<V>(89.0f));
    V rounded = mad(bounded, all<V>(log2_e), all<V>(rounder - 1));
    V r = subtract_ln2s(bounded, rounded - (rounder - 1));
    V half_scale = power_of_two(rounded);  // 2^n itself can overflow where the result does not
    V half = mad(expm1_near_zero(r), half_scale, half_scale - 0.5f);
    return abs(x) < 0x1p-25f ? x : half + half;
}

// Splits x into 2^exponent * mantissa, with the mantissa in [0.75, 1.5). Where log(x) is not finite, one of the two
// carries that result.
template <class V> GK_INLINE void split(V x, V& exponent, V& mantissa) {
#ifdef GK_AVX512
    V excess;
    asm("vgetmantps $15, %1, %0" : "=v"(mantissa) : "v"(x));
    asm("vgetexpps %1, %0" : "=v"(exponent) : "v"(x));
    asm("vgetexpps %1, %0" : "=v"(excess) : "v"(mantissa));
    exponent -= excess;
#else
    auto subnormal = x < 0x1p-126f;
    auto bits = (Signed<V>)(subnormal ? x * 0x1p23f : x);
    auto n = (bits - 0x3f400000) >> 23;
    mantissa = (V)(bits - (Signed<V>)((Unsigned<V>)n << 23));
    exponent = convert<f32>(n + (subnormal & -23));
    exponent = x < infinity ? exponent : x;
    exponent = x <= 0 ? (x == 0 ? all<V>(-infinity) : all<V>(__builtin_nanf(""))) : exponent;
#endif
}

// log(2^exponent * (1 + f)) + tail, for f in [-0.25, 0.5] and a tail too small to have been part of f.
template <class V> GK_INLINE V log_of_parts(V exponent, V f, V tail) {
    V curve = polynomial(f, -0.5f, 0.3333345f, -0.25000107f, 0.19990838f, -0.16646951f, 0.14477932f, -0.13163681f,
                         0.10470465f, -0.045131817f);
    return mad(exponent, all<V>(ln2), mad(f * f, curve, tail) + f);
}

template <class V> GK_INLINE V log(V x) {
    V exponent, mantissa;
    split(x, exponent, mantissa);
    return log_of_parts(exponent, mantissa - 1.0f, V{});
}

template <class V> GK_INLINE V log1p(V x) {
    V sum = 1.0f + x, exponent, mantissa;
    split(sum, exponent, mantissa);
    V lost = (x - (sum - 1.0f)) / sum;
    return copysign(log_of_parts(exponent, mantissa - 1.0f, lost == lost ? lost : V{}), x);
}

// With |x| = n * ln 2 / 2 + h, tanh's addition formula needs one short polynomial and one division.
template <class V> GK_INLINE V tanh(V x) {
    V magnitude = at_most(abs(x), all<V>(10.0f));
    V rounded = mad(magnitude, all<V>(2 * log2_e), all<V>(rounder));
    V h = mad(rounded - rounder, all<V>(-ln2 / 2), magnitude);  // |h| <= ln 2 / 4
    V square = h * h;
    V tanh_h = mad(h * square, polynomial(square, -0.33333322f, 0.1333114f, -0.05271453f), h);
    V below = power_of_two(rounded) - 1.0f, above = power_of_two(rounded) + 1.0f;
    return copysign(mad(above, tanh_h, below) / mad(below, tanh_h, above), x);
}

// erf = -expm1(log erfc), and log erfc is smooth enough for one polynomial on all of [0, 4].
template <class V> GK_INLINE V erf(V x) {
    V a = at_most(abs(x), all<V>(4.0f));
    V slope = polynomial(a, 0.12837917f, 0.63661957f, 0.102776304f, -0.019147823f, -0.00016950352f, 0.0016756741f,
                         -0.0006373609f, 0.00011886015f, -9.387766e-06f);
    V log_erfc = -mad(a, slope, a);
    V rounded = mad(log_erfc, all<V>(log2_e), all<V>(rounder));
    V r = mad(rounded - rounder, all<V>(-ln2), log_erfc);
    V power = power_of_two(rounded);
    return copysign(mad(expm1_near_zero(r), power, power - 1.0f), x);
}

// Beyond this, three floats of pi are too few.
constexpr f32 largest_reduced_angle = 65536.0f;

// sin(x + shift * pi / 2).
template <int shift, class V> GK_INLINE V shifted_sin(V x) {
    V rounded = fma(x, all<V>(0.636619772f), all<V>(0x1.8p23f));
    V quarters = rounded - 0x1.8p23f;
    V r = fma(quarters, all<V>(-1.57079637f), x);
    r = fma(quarters, all<V>(4.37113883e-8f), r);
    r = fma(quarters, all<V>(1.71512451e-15f), r);  // |r| <= 0.79
    V square = r * r;
    V sine = fma(r * square, polynomial(square, -0.16666654f, 0.008332106f, -0.00019507846f), r);
    V cosine = polynomial(square, 1.0f, -0.5f, 0.041666646f, -0.0013887304f, 2.4431201e-05f);
    auto quadrant = (Unsigned<V>)rounded + shift;
    return (V)((Unsigned<V>)((quadrant & 1) != 0 ? cosine : sine) ^ (quadrant & 2) << 30);
}

// Only the lanes that need libm take its answer, so no lane depends on its neighbours.
template <class V> static __attribute__((noinline, cold)) V redo_large_angles(f32 (*exact)(f32), V x, V result) {
    for (int i = 0; i < lanes<V>; ++i)
        if (abs(x[i]) > largest_reduced_angle) result[i] = exact(x[i]);
    return result;
}

template <class V> GK_INLINE V sin(V x) {
    if constexpr (!has_fma) return GK_LIBM(sin, x);
    V result = x == 0 ? x : shifted_sin<0>(x);
    if (!any(less(all<V>(largest_reduced_angle), abs(x)))) return result;
    return redo_large_angles([](f32 angle) { return __builtin_sinf(angle); }, x, result);
}

template <class V> GK_INLINE V cos(V x) {
    if constexpr (!has_fma) return GK_LIBM(cos, x);
    V result = shifted_sin<1>(x);
    if (!any(less(all<V>(largest_reduced_angle), abs(x)))) return result;
    return redo_large_angles([](f32 angle) { return __builtin_cosf(angle); }, x, result);
}

// A negative exponent truncates to 0, unless the base is 1 or -1.
template <class V> GK_INLINE V integer_power(V base, V exponent) {
    V result = all<V>(1), square = base;
    for (V left = exponent < 0 ? exponent & 1 : exponent; any(not_equal(left, V{})); left >>= 1) {
        result = (left & 1) != 0 ? result * square : result;
        square *= square;
    }
    return exponent < 0 ? (abs(base) == 1 ? result : V{}) : result;
}

}  // namespace detail

// A scalar takes the vector code too, which spares it branches.
#define GK_INLINE_FOR_F32(name)                                                                     \
    template <class V> GK_INLINE V name(V x) {                                                      \
        if constexpr (detail::holds<V, f32>) return detail::trim<V>(detail::name(detail::pad(x)));  \
        else return GK_LIBM(name, x);                                                               \
    }
#define GK_UNARY(name) template <class V> GK_INLINE V name(V x) { return GK_LIBM(name, x); }
#define GK_BINARY(name) template <class V> GK_INLINE V name(V x, V y) { return GK_LIBM(name, x, y); }

GK_INLINE_FOR_F32(exp)
GK_INLINE_FOR_F32(exp2)
GK_INLINE_FOR_F32(expm1)
GK_INLINE_FOR_F32(log)
GK_INLINE_FOR_F32(log1p)
GK_INLINE_FOR_F32(tanh)
GK_INLINE_FOR_F32(erf)
GK_INLINE_FOR_F32(sin)
GK_INLINE_FOR_F32(cos)
GK_UNARY(log2)
GK_UNARY(log10)
GK_UNARY(tan)
GK_UNARY(erfc)
GK_UNARY(asin)
GK_UNARY(acos)
GK_UNARY(atan)
GK_UNARY(sinh)
GK_UNARY(cosh)
GK_UNARY(asinh)
GK_UNARY(acosh)
GK_UNARY(atanh)
GK_UNARY(lgamma)
GK_BINARY(atan2)
GK_BINARY(hypot)
GK_BINARY(nextafter)

#undef GK_INLINE_FOR_F32
#undef GK_UNARY
#undef GK_BINARY

template <class V> GK_INLINE V one_plus_exp(V x) {
    if constexpr (detail::holds<V, f32>) return detail::trim<V>(detail::one_plus_exp(detail::pad(x)));
    else return exp(x) + 1;
}

template <class V> GK_INLINE V pow(V base, V exponent) {
    if constexpr (detail::is_float<V>) return GK_LIBM(pow, base, exponent);
    else return detail::integer_power(base, exponent);
}

// Threefry-2x32, as in ir/primitives.py.
template <class V> GK_INLINE V random_bits(V key0, V key1, V row, V column) {
    using U = detail::Unsigned<V>;
    constexpr int turns[2][4] = {{17, 29, 16, 24}, {13, 15, 26, 6}};
    U keys[3] = {(U)key0, (U)key1, (U)key0 ^ (U)key1 ^ 0x1BD11BDAu}, a = (U)row + keys[0], b = (U)column + keys[1];
#pragma GCC unroll 5
    for (u32 block = 1; block < 6; ++block) {
#pragma GCC unroll 4
        for (int turn : turns[block % 2]) a += b, b = a ^ (b << turn | b >> (32 - turn));
        a += keys[block % 3], b += keys[(block + 1) % 3] + block;
    }
    return (V)a;
}

}  // namespace gk
