// Arithmetic on scalars and vectors alike. A lane's bits never depend on the vector's width (NaN payloads aside).
//
// No header is included, because headers are most of a kernel's compile time. Instructions that vector extensions
// cannot express are inline assembly: one line serves every register width, in GCC and Clang alike.
#pragma once

#define GK_INLINE static inline __attribute__((always_inline))

#if defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#define GK_AVX2
#if defined(__AVX512F__) && defined(__AVX512VL__) && defined(__AVX512BW__) && defined(__AVX512DQ__)
#define GK_AVX512
#endif
#elif defined(__aarch64__)
#define GK_NEON
#endif

#ifdef __has_builtin
#define GK_HAS_BUILTIN(name) __has_builtin(name)
#else
#define GK_HAS_BUILTIN(name) 0
#endif

namespace gk {

// ---- Types

using i8 = signed char;
using u8 = unsigned char;
using i16 = short;
using u16 = unsigned short;
using i32 = int;
using u32 = unsigned;
using i64 = __INT64_TYPE__;
using u64 = __UINT64_TYPE__;
using f32 = float;
using f64 = double;
enum class f16 : u16 {};
enum class bf16 : u16 {};
enum class b8 : u8 {};
// A bfloat16 made from floats whose NaNs are zero in their lower half. Rounding needs no test for those.
enum class tame_bf16 : u16 {};

namespace detail {

template <class A, class B> constexpr bool same = false;
template <class A> constexpr bool same<A, A> = true;
template <class S> constexpr bool is_bf16 = same<S, bf16> || same<S, tame_bf16>;

template <bool first, class A, class B> struct Either { using type = B; };
template <class A, class B> struct Either<true, A, B> { using type = A; };
template <bool first, class A, class B> using If = typename Either<first, A, B>::type;

template <class T, int N> struct VectorOf { typedef T type __attribute__((vector_size(N * sizeof(T)))); };
template <class T> struct VectorOf<T, 1> { using type = T; };

template <class T> T by_value(T);
template <class V, class = void> struct ElementOf { using type = V; };
template <class V> struct ElementOf<V, decltype(void(V{}[0]))> { using type = decltype(by_value(V{}[0])); };

template <int... I> struct Indices {};
template <int N, int... I> struct CountTo : CountTo<N - 1, N - 1, I...> {};
template <int... I> struct CountTo<0, I...> { using type = Indices<I...>; };
template <int N> using UpTo = typename CountTo<N>::type;

}  // namespace detail

template <class T, int N> using Vec = typename detail::VectorOf<T, N>::type;
template <class V> using Element = typename detail::ElementOf<V>::type;
template <class V> constexpr int lanes = sizeof(V) / sizeof(Element<V>);

// The type in which values stored as S are computed. A boolean is an i32 that is 0 or -1.
template <class S>
using Compute = detail::If<detail::same<S, f16> || detail::is_bf16<S>, f32, detail::If<sizeof(S) < 4, i32, S>>;

namespace detail {

template <class V, class T> constexpr bool holds = same<Element<V>, T>;
template <class V> constexpr bool is_float = holds<V, f32> || holds<V, f64>;
template <class T, class V> using Like = Vec<T, lanes<V>>;
template <class V> using Signed = Like<If<sizeof(Element<V>) == 8, i64, i32>, V>;
template <class V> using Unsigned = Like<If<sizeof(Element<V>) == 8, u64, u32>, V>;
template <class V> constexpr int width = 8 * sizeof(Element<V>);

template <class To, class From> GK_INLINE To reinterpret(From v) {
    static_assert(sizeof(To) == sizeof(From));
    if constexpr (lanes<To> > 1 && lanes<From> > 1) {
        return (To)v;
    } else {
        union { From from; To to; } both = {v};
        return both.to;
    }
}

// Instructions take whole registers, so a value under 16 bytes is padded with zero lanes and trimmed afterwards.
template <class V> using Padded = Vec<Element<V>, (sizeof(V) < 16 ? 16 : sizeof(V)) / sizeof(Element<V>)>;
template <class V> using Word = If<sizeof(V) == 8, f64, If<sizeof(V) == 4, f32, u16>>;

template <class V> GK_INLINE Padded<V> pad(V v) {
    if constexpr (sizeof(V) >= 16) return v;
    else if constexpr (lanes<V> == 1) return Padded<V>{v};
    else return (Padded<V>)Padded<Word<V>>{reinterpret<Word<V>>(v)};
}

template <class V> GK_INLINE V trim(Padded<V> v) {
    if constexpr (sizeof(V) >= 16) return v;
    else if constexpr (lanes<V> == 1) return v[0];
    else return reinterpret<V>(((Padded<Word<V>>)v)[0]);
}

// Lanes I... of a followed by b.
template <int... I, class V> GK_INLINE Vec<Element<V>, sizeof...(I)> shuffle(V a, V b) {
#if GK_HAS_BUILTIN(__builtin_shufflevector)
    return __builtin_shufflevector(a, b, I...);
#else
    if constexpr (sizeof...(I) == lanes<V>) return __builtin_shuffle(a, b, Signed<V>{I...});
    else return Vec<Element<V>, sizeof...(I)>{(I < lanes<V> ? a : b)[I % lanes<V>]...};
#endif
}

template <int start, int step, class V, int... I> GK_INLINE auto slice(V v, Indices<I...>) {
    return shuffle<start + step * I...>(v, v);
}

template <class V, int... I> GK_INLINE V repeat(Element<V> x, Indices<I...>) { return V{((void)I, x)...}; }
template <class V, int... I> GK_INLINE V count_up(Indices<I...>) { return V{I...}; }

template <class V> GK_INLINE V all(Element<V> x) {
    if constexpr (lanes<V> == 1) return x;
    else return repeat<V>(x, UpTo<lanes<V>>{});
}

// C's conversion of each lane.
template <class T, class V> GK_INLINE Like<T, V> convert(V v) {
    using Result = Like<T, V>;
    if constexpr (holds<V, T>) return v;
    else if constexpr (lanes<V> == 1) return (T)v;
#ifdef GK_AVX2
    // GCC widens half a register at a time, and bytes one by one.
    else if constexpr (sizeof(T) > sizeof(Element<V>) && is_float<V> == is_float<T>) {
        Padded<Result> wide;
        if constexpr (holds<V, f32>) asm("vcvtps2pd %1, %0" : "=v"(wide) : "v"(pad(v)));
        else if constexpr (holds<V, i32>) asm("vpmovsxdq %1, %0" : "=v"(wide) : "v"(pad(v)));
        else if constexpr (holds<V, i16>) asm("vpmovsxwd %1, %0" : "=v"(wide) : "v"(pad(v)));
        else if constexpr (holds<V, u16>) asm("vpmovzxwd %1, %0" : "=v"(wide) : "v"(pad(v)));
        else if constexpr (holds<V, i8>) asm("vpmovsxbd %1, %0" : "=v"(wide) : "v"(pad(v)));
        else if constexpr (holds<V, u8>) asm("vpmovzxbd %1, %0" : "=v"(wide) : "v"(pad(v)));
        else static_assert(sizeof(V) == 0, "no such widening");
        return trim<Result>(wide);
    }
#endif
#ifdef GK_AVX512
    else if constexpr (sizeof(T) < sizeof(Element<V>) && !is_float<V> && !is_float<T>) {
        Padded<Result> low;
        if constexpr (sizeof(T) == 4) asm("vpmovqd %1, %0" : "=v"(low) : "v"(pad(v)));
        else if constexpr (sizeof(T) == 2) asm("vpmovdw %1, %0" : "=v"(low) : "v"(pad(v)));
        else asm("vpmovdb %1, %0" : "=v"(low) : "v"(pad(v)));
        return trim<Result>(low);
    }
#elif defined(GK_AVX2)
    else if constexpr (same<V, Vec<i64, 4>> && same<T, i32>) return slice<0, 2>((Vec<i32, 8>)v, UpTo<4>{});
#endif
    else if constexpr (sizeof(T) == 1 && sizeof(Element<V>) == 4) return convert<T>(convert<i16>(v));
    else return __builtin_convertvector(v, Result);
}

template <class C> GK_INLINE auto boolean(C comparison) {
    if constexpr (same<C, bool>) return -i32(comparison);
    else return convert<i32>(reinterpret<Signed<C>>(comparison));
}

// A scalar function of each lane. The loop stays rolled: it is for calls that cost more than it does.
template <class F, class V, class... Rest> GK_INLINE V per_lane(F function, V v, Rest... rest) {
    if constexpr (lanes<V> == 1) {
        return function(v, rest...);
    } else {
        V result = v;
#pragma GCC unroll 1
        for (int i = 0; i < lanes<V>; ++i) result[i] = function(v[i], rest[i]...);
        return result;
    }
}

// libm's function of this name, for the enclosing template's type V.
#define GK_LIBM(name, ...)                                                           \
    detail::per_lane([](auto... x) {                                                 \
        if constexpr (detail::holds<V, f32>) return __builtin_##name##f(x...);       \
        else return __builtin_##name(x...);                                          \
    }, __VA_ARGS__)

}  // namespace detail

// ---- Lanes

template <int N, class T> GK_INLINE Vec<T, N> splat(T x) { return detail::all<Vec<T, N>>(x); }
template <class T, int N> GK_INLINE Vec<T, N> iota() { return detail::count_up<Vec<T, N>>(detail::UpTo<N>{}); }
template <int N> GK_INLINE Vec<i32, N> first(i64 count) { return detail::boolean(iota<i32, N>() < i32(count)); }

template <class V> GK_INLINE Element<V> lane(V v, i64 i) {
    if constexpr (lanes<V> == 1) return v;
    else return v[i];
}

template <class V> GK_INLINE V select(Vec<i32, lanes<V>> mask, V a, V b) {
    using Bits = detail::Signed<V>;
    Bits wide = detail::convert<Element<Bits>>(mask);
    if constexpr (lanes<V> > 1) {
        return wide < 0 ? a : b;
    } else {  // a conditional would become a branch, which data mispredicts
        Bits x = detail::reinterpret<Bits>(a), y = detail::reinterpret<Bits>(b);
        return detail::reinterpret<V>(y ^ ((x ^ y) & wide >> (detail::width<V> - 1)));
    }
}

template <class T, class V> GK_INLINE Vec<T, lanes<V>> bitcast(V v) { return detail::reinterpret<Vec<T, lanes<V>>>(v); }

// ---- Comparisons and bits

template <class V> GK_INLINE Vec<i32, lanes<V>> equal(V a, V b) { return detail::boolean(a == b); }
template <class V> GK_INLINE Vec<i32, lanes<V>> not_equal(V a, V b) { return detail::boolean(a != b); }
template <class V> GK_INLINE Vec<i32, lanes<V>> less(V a, V b) { return detail::boolean(a < b); }
template <class V> GK_INLINE Vec<i32, lanes<V>> less_equal(V a, V b) { return detail::boolean(a <= b); }
template <class V> GK_INLINE Vec<i32, lanes<V>> is_nan(V v) { return detail::boolean(v != v); }

template <class V> GK_INLINE V bit_and(V a, V b) { return a & b; }
template <class V> GK_INLINE V bit_or(V a, V b) { return a | b; }
template <class V> GK_INLINE V bit_xor(V a, V b) { return a ^ b; }
template <class V> GK_INLINE V bit_not(V v) { return ~v; }

// A count that is negative, or not below the width, shifts every bit out.
template <class V> GK_INLINE V shift_left(V v, V count) {
    using U = detail::Unsigned<V>;
    constexpr int last = detail::width<V> - 1;
    return (U)count <= last ? (V)((U)v << ((U)count & last)) : V{};
}

template <class V> GK_INLINE V shift_right(V v, V count) {
    constexpr int last = detail::width<V> - 1;
    return v >> ((detail::Unsigned<V>)count <= last ? count : detail::all<V>(last));
}

// ---- Arithmetic. Integers wrap, because kernels are built with -fwrapv.

template <class V> GK_INLINE V add(V a, V b) { return a + b; }
template <class V> GK_INLINE V sub(V a, V b) { return a - b; }
template <class V> GK_INLINE V mul(V a, V b) { return a * b; }
template <class V> GK_INLINE V neg(V v) { return -v; }

template <class V> GK_INLINE V abs(V v) {
    using namespace detail;
    if constexpr (!is_float<V>) return v < 0 ? -v : v;
    else if constexpr (lanes<V> == 1) return GK_LIBM(fabs, v);
    else return (V)((Unsigned<V>)v & ~(Unsigned<V>)all<V>(-0.0));
}

template <class V> GK_INLINE V copysign(V magnitude, V sign) {
    using namespace detail;
    using U = Unsigned<V>;
    if constexpr (lanes<V> == 1) return GK_LIBM(copysign, magnitude, sign);
    else return (V)((U)abs(magnitude) | ((U)sign & (U)all<V>(-0.0)));
}

namespace detail {

// Each gives `v` when the two are equal or either is NaN, which is what x86 does in one instruction.
template <class V> GK_INLINE V at_least(V v, V bound) {
#ifdef GK_AVX2
    if constexpr (is_float<V> && lanes<V> > 1) {
        Padded<V> result;
        if constexpr (holds<V, f32>) asm("vmaxps %1, %2, %0" : "=v"(result) : "v"(pad(v)), "v"(pad(bound)));
        else asm("vmaxpd %1, %2, %0" : "=v"(result) : "v"(pad(v)), "v"(pad(bound)));
        return trim<V>(result);
    }
#endif
    return bound > v ? bound : v;
}

template <class V> GK_INLINE V at_most(V v, V bound) {
#ifdef GK_AVX2
    if constexpr (is_float<V> && lanes<V> > 1) {
        Padded<V> result;
        if constexpr (holds<V, f32>) asm("vminps %1, %2, %0" : "=v"(result) : "v"(pad(v)), "v"(pad(bound)));
        else asm("vminpd %1, %2, %0" : "=v"(result) : "v"(pad(v)), "v"(pad(bound)));
        return trim<V>(result);
    }
#endif
    return bound < v ? bound : v;
}

// The two divisors that can trap become 1.
template <class V> GK_INLINE V safe_divisor(V b) { return (Unsigned<V>)b + 1 <= 1 ? all<V>(1) : b; }

}  // namespace detail

// Pass an accumulator as `a`, whose path is the shorter. A tie between zeros gives `a`, so relu keeps -0.0.
template <class V> GK_INLINE V maximum(V a, V b) {
    V larger = detail::at_least(a, b);
    return b != b ? b : larger;
}

template <class V> GK_INLINE V minimum(V a, V b) {
    V smaller = detail::at_most(a, b);
    return b != b ? b : smaller;
}

// Rounds once on every machine, so it is slow on those that have no such instruction.
template <class V> GK_INLINE V fma(V a, V b, V c) {
    using namespace detail;
    if constexpr (!is_float<V>) return a * b + c;
    else if constexpr (lanes<V> == 1) return GK_LIBM(fma, a, b, c);
    else if constexpr (sizeof(V) < 16) return trim<V>(fma(pad(a), pad(b), pad(c)));
#if GK_HAS_BUILTIN(__builtin_elementwise_fma)
    else return __builtin_elementwise_fma(a, b, c);
#elif defined(GK_AVX2)
    // Builtins leave the compiler to choose which operand is overwritten.
#ifdef GK_AVX512
    else if constexpr (same<V, Vec<f32, 16>>) return __builtin_ia32_vfmaddps512_mask(a, b, c, -1, 4);
    else if constexpr (same<V, Vec<f64, 8>>) return __builtin_ia32_vfmaddpd512_mask(a, b, c, -1, 4);
#endif
    else if constexpr (same<V, Vec<f32, 8>>) return __builtin_ia32_vfmaddps256(a, b, c);
    else if constexpr (same<V, Vec<f64, 4>>) return __builtin_ia32_vfmaddpd256(a, b, c);
    else if constexpr (holds<V, f32>) return __builtin_ia32_vfmaddps(a, b, c);
    else return __builtin_ia32_vfmaddpd(a, b, c);
#elif defined(GK_NEON)
    else {
        if constexpr (holds<V, f32>) asm("fmla %0.4s, %1.4s, %2.4s" : "+w"(c) : "w"(a), "w"(b));
        else asm("fmla %0.2d, %1.2d, %2.2d" : "+w"(c) : "w"(a), "w"(b));
        return c;
    }
#else
    else return GK_LIBM(fma, a, b, c);
#endif
}

#if defined(GK_AVX2)
#define GK_INSTRUCTION(x86, immediate, neon)                                                        \
    if constexpr (detail::holds<V, f32>) asm(x86 "ps " immediate "%1, %0" : "=v"(out) : "v"(in));   \
    else asm(x86 "pd " immediate "%1, %0" : "=v"(out) : "v"(in))
#elif defined(GK_NEON)
#define GK_INSTRUCTION(x86, immediate, neon)                                                        \
    if constexpr (detail::holds<V, f32>) asm(neon " %0.4s, %1.4s" : "=w"(out) : "w"(in));           \
    else asm(neon " %0.2d, %1.2d" : "=w"(out) : "w"(in))
#endif

#ifdef GK_INSTRUCTION
#define GK_UNARY(name, libm, x86, immediate, neon)            \
    template <class V> GK_INLINE V name(V v) {                \
        if constexpr (lanes<V> == 1) {                        \
            return GK_LIBM(libm, v);                          \
        } else {                                              \
            detail::Padded<V> in = detail::pad(v), out;       \
            GK_INSTRUCTION(x86, immediate, neon);             \
            return detail::trim<V>(out);                      \
        }                                                     \
    }
#else
#define GK_UNARY(name, libm, x86, immediate, neon) \
    template <class V> GK_INLINE V name(V v) { return GK_LIBM(libm, v); }
#endif

#ifdef GK_AVX512
#define GK_ROUND "vrndscale"
#else
#define GK_ROUND "vround"
#endif

GK_UNARY(sqrt, sqrt, "vsqrt", "", "fsqrt")
GK_UNARY(round, rint, GK_ROUND, "$8, ", "frintn")
GK_UNARY(floor, floor, GK_ROUND, "$9, ", "frintm")
GK_UNARY(ceil, ceil, GK_ROUND, "$10, ", "frintp")
GK_UNARY(trunc, trunc, GK_ROUND, "$11, ", "frintz")

#undef GK_ROUND
#undef GK_UNARY
#undef GK_INSTRUCTION

// Integer division never traps: a zero divisor gives an arbitrary value, and MIN / -1 wraps.
template <class V> GK_INLINE V trunc_div(V a, V b) {
    if constexpr (detail::is_float<V>) return trunc(a / b);
    else return b == -1 ? -a : a / detail::safe_divisor(b);
}

template <class V> GK_INLINE V div(V a, V b) {
    if constexpr (detail::is_float<V>) return a / b;
    else return trunc_div(a, b);
}

template <class V> GK_INLINE V fmod(V a, V b) {
    if constexpr (detail::is_float<V>) return GK_LIBM(fmod, a, b);
    else return a % detail::safe_divisor(b);
}

// ---- Conversions

// A float that the integer type cannot hold gives its minimum, as eager does on x86.
template <class T, class V> GK_INLINE Vec<T, lanes<V>> cast(V v) {
    using namespace detail;
    if constexpr (is_float<V> && !is_float<T>) {
        constexpr Element<V> limit = u64(1) << (width<T> - 1);
        v = abs(v) < limit ? v : all<V>(-limit);
    }
    return convert<T>(v);
}

namespace detail {

template <class H> GK_INLINE Like<f32, H> from_half(H half) {
    using V = Like<f32, H>;
#if defined(GK_AVX2)
    Padded<V> wide;
    asm("vcvtph2ps %1, %0" : "=v"(wide) : "v"(pad(half)));
    return trim<V>(wide);
#elif defined(GK_NEON)
    Padded<V> wide;
    asm("fcvtl %0.4s, %1.4h" : "=w"(wide) : "w"(pad(half)));
    return trim<V>(wide);
#else
    auto bits = bitcast<u32>(convert<i32>(half));
    auto magnitude = (bits & 0x7fff) << 13;
    V finite = bitcast<f32>(magnitude) * 0x1p112f;  // moves the exponent's bias, and normalises subnormals
    auto wide = finite < 65536.0f ? bitcast<u32>(finite) : magnitude | 0x7f800000;
    return bitcast<f32>(wide | (bits & 0x8000) << 16);
#endif
}

template <class V> GK_INLINE Like<u16, V> to_half(V v) {
    using H = Like<u16, V>;
#if defined(GK_AVX2)
    Padded<H> half;
    asm("vcvtps2ph $8, %1, %0" : "=v"(half) : "v"(pad(v)));
    return trim<H>(half);
#elif defined(GK_NEON)
    Padded<H> half;
    asm("fcvtn %0.4h, %1.4s" : "=w"(half) : "w"(pad(v)));
    return trim<H>(half);
#else
    V magnitude = at_most(abs(v), all<V>(65536.0f));
    auto bits = bitcast<u32>(magnitude);
    auto normal = (bits - (112 << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
    auto subnormal = bitcast<u32>(magnitude + 0.5f) & 0x7ff;  // an ulp of 0.5 is the smallest half
    auto half = v != v ? all<Like<u32, V>>(0x7e00) : magnitude < 0x1p-14f ? subnormal : normal;
    return convert<u16>(half | (bitcast<u32>(v) >> 16 & 0x8000));
#endif
}

// The nearest bfloat16 in the upper half of each lane. Unless it is `cleared`, the lower half is arbitrary.
template <class S, bool cleared, class V> GK_INLINE Like<u32, V> round_to_upper_half(V v) {
    using U = Like<u32, V>;
    constexpr u32 kept = cleared ? 0xffff0000 : 0xffffffff;
    U bits = bitcast<u32>(v), rounded = (bits + 0x7fff + (bits >> 16 & 1)) & kept;
#if defined(GK_AVX512) && defined(__AVX512VNNI__)
    if constexpr (sizeof(V) >= 16) {  // the sum in two instructions: the second adds both halves of its operand
        auto halves = (bits & 0x10000) | 0x7fff;
        rounded = bits;
        asm("vpdpwssd %2, %1, %0" : "+v"(rounded) : "v"(halves), "v"(all<U>(0x10001)));
        rounded &= kept;
    }
#elif defined(GK_AVX2)
    if constexpr (sizeof(V) >= 16) {  // one instruction fewer: round half up, then make a tie even
        // A tie leaves the lower half zero; any other saturates the mask to 0xffff0000.
        U up = bits + 0x8000, mask;
        asm("vpaddusw %2, %1, %0" : "=v"(mask) : "v"(up << 16), "v"(all<U>(0xfffe0000)));
        rounded = up & mask;
    }
#endif
    if constexpr (same<S, tame_bf16>) return rounded;
    else return v != v ? all<U>(0x7fc00000) : rounded;
}

}  // namespace detail

// The value that storing as S and loading again would give.
template <class S, class V> GK_INLINE Vec<Compute<S>, lanes<V>> narrow(V v) {
    using namespace detail;
    if constexpr (same<S, b8>) return not_equal(v, V{});
    else if constexpr (same<S, f16>) return from_half(to_half(cast<f32>(v)));
    else if constexpr (is_bf16<S>) return bitcast<f32>(round_to_upper_half<S, true>(cast<f32>(v)));
    else if constexpr (same<S, u8>) return cast<i32>(v) & 0xff;
    else if constexpr (same<S, i8>) return ((cast<i32>(v) & 0xff) ^ 0x80) - 0x80;
    else if constexpr (same<S, i16>) return ((cast<i32>(v) & 0xffff) ^ 0x8000) - 0x8000;
    else return cast<S>(v);
}

// ---- Across lanes

// Combines the upper half of the lanes with the lower, until one is left.
#define GK_REDUCTION(name, combine)                                                                    \
    template <class V> GK_INLINE Element<V> name(V v) {                                                \
        constexpr int half = lanes<V> / 2;                                                             \
        constexpr detail::UpTo<half> each;                                                             \
        if constexpr (half == 0) return v;                                                             \
        else if constexpr (half == 1) return combine(v[0], v[1]);                                      \
        else return name(combine(detail::slice<0, 1>(v, each), detail::slice<half, 1>(v, each)));      \
    }

GK_REDUCTION(reduce_sum, add)
GK_REDUCTION(reduce_prod, mul)
GK_REDUCTION(reduce_max, maximum)
GK_REDUCTION(reduce_min, minimum)

#undef GK_REDUCTION

template <class M> GK_INLINE bool any(M mask) {
#ifdef GK_AVX2
    if constexpr (lanes<M> > 1) {
        u32 signs;
        if constexpr (lanes<M> == 16) asm("vpmovd2m %1, %0" : "=k"(signs) : "v"(mask));
        else asm("vmovmskps %1, %0" : "=r"(signs) : "x"(detail::pad(mask)));
        return signs != 0;
    }
#endif
    return reduce_sum(mask) != 0;
}

namespace detail {

template <int block, class V, int... I> GK_INLINE void swap_blocks(V& upper, V& lower, Indices<I...>) {
    constexpr int N = lanes<V>;
    V was_upper = upper;
    upper = shuffle<(I & block ? N + I - block : I)...>(was_upper, lower);
    lower = shuffle<(I & block ? N + I : I + block)...>(was_upper, lower);
}

// Swaps the off-diagonal quarters of every square of side 2 * block, then of the squares inside those.
template <int block, class V, int... Pair> GK_INLINE void transpose_blocks(V* rows, Indices<Pair...> pairs) {
    (swap_blocks<block>(rows[2 * Pair - Pair % block], rows[2 * Pair - Pair % block + block], UpTo<lanes<V>>{}), ...);
    if constexpr (block > 1) transpose_blocks<block / 2>(rows, pairs);
}

}  // namespace detail

template <int N, class V> GK_INLINE void transpose(V (&rows)[N]) {
    static_assert(lanes<V> == N);
    if constexpr (N > 1) detail::transpose_blocks<N / 2>(rows, detail::UpTo<N / 2>{});
}

}  // namespace gk
