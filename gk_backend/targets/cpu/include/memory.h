// Loads and stores between a storage type S and its compute type. No alignment is assumed, and a lane that is
// switched off reads as 0 and touches no memory. The compiler takes a masked move to cover its whole register, so
// a local array that is used with one must be at least that large.
#pragma once

#include "vector.h"

// AddressSanitizer cannot see into assembly, so it gets the plain loops.
#if defined(GK_AVX2) && !defined(__SANITIZE_ADDRESS__)
#define GK_MASKED_MOVES
#endif

namespace gk {

template <class S, int N> using Loaded = Vec<Compute<S>, N>;

namespace detail {

// The arithmetic type that carries the bits of an S.
template <class S> using Raw = If<same<S, f16> || is_bf16<S>, u16, If<same<S, b8>, u8, S>>;

template <class V> struct __attribute__((packed, may_alias)) Unaligned { V value; };

// With AVX-512, one permutation of 16-bit words replaces a change of width and a shift.
template <class R> GK_INLINE Like<u32, R> to_upper_halves(R words) {
#ifdef GK_AVX512
    if constexpr (lanes<R> == 16) {
        Vec<u32, 16> wide, from = count_up<Vec<u32, 16>>(UpTo<16>{}) << 16;
        asm("vpermw %g1, %2, %0%{%3%}%{z%}" : "=v"(wide) : "v"(words), "v"(from), "Yk"(0xaaaaaaaau));
        return wide;
    }
#endif
    return bitcast<u32>(convert<i32>(words)) << 16;
}

template <class V> GK_INLINE Like<u16, V> upper_halves(V wide) {
#ifdef GK_AVX512
    if constexpr (lanes<V> == 16) {
        Vec<u16, 16> words, from = count_up<Vec<u16, 16>>(UpTo<16>{}) * 2 + 1;
        asm("vpermw %1, %g2, %g0" : "=v"(words) : "v"(wide), "v"(from));
        return words;
    }
#elif defined(GK_AVX2)
    if constexpr (lanes<V> == 8) {  // bytes move only within halves of a register
        auto words = (Vec<u16, 16>)wide;
        auto quarters = (Vec<u64, 4>)shuffle<1, 3, 5, 7, 1, 3, 5, 7, 9, 11, 13, 15, 9, 11, 13, 15>(words, words);
        return (Vec<u16, 8>)shuffle<0, 2>(quarters, quarters);
    }
#endif
    return convert<u16>(wide >> 16);
}

template <class S, class R> GK_INLINE Loaded<S, lanes<R>> decode(R raw) {
    if constexpr (same<S, f16>) return from_half(raw);
    else if constexpr (same<S, bf16>) return bitcast<f32>(to_upper_halves(raw));
    else if constexpr (same<S, b8>) return narrow<b8>(convert<i32>(raw));
    else return convert<Compute<S>>(raw);
}

template <class S, class V> GK_INLINE Like<Raw<S>, V> encode(V v) {
    if constexpr (same<S, f16>) return to_half(cast<f32>(v));
    else if constexpr (is_bf16<S>) return upper_halves(round_to_upper_half<S, false>(cast<f32>(v)));
    else if constexpr (same<S, b8>) return convert<u8>(-narrow<b8>(v));
    else return convert<S>(cast<Compute<S>>(v));
}

template <class S> GK_INLINE Raw<S> read(const S* p) { return ((const Unaligned<Raw<S>>*)p)->value; }
template <class S, class R> GK_INLINE void write(S* p, R raw) { ((Unaligned<R>*)p)->value = raw; }

template <class S, int... I> GK_INLINE auto read_strided(const S* p, i64 stride, Indices<I...>) {
    return Vec<Raw<S>, sizeof...(I)>{read(p + I * stride)...};
}

// The two loads overlap by one element, so that neither reads past the last one wanted.
template <class S, int... I> GK_INLINE auto read_every_other(const S* p, Indices<I...>) {
    constexpr int N = sizeof...(I);
    using Whole = const Unaligned<Vec<Raw<S>, N>>;
    return shuffle<(2 * I + (2 * I >= N))...>(((Whole*)p)->value, ((Whole*)(p + N - 1))->value);
}

template <class S, class R, int... I> GK_INLINE void write_strided(S* p, i64 stride, R raw, Indices<I...>) {
    (write(p + I * stride, lane(raw, I)), ...);
}

template <int N, class S> GK_INLINE Vec<Raw<S>, N> read_first(const S* p, i64 stride, i64 count) {
    if constexpr (N == 1) {
        return count > 0 ? read(p) : Raw<S>{};
    } else {
        Vec<Raw<S>, N> raw = {};
#pragma GCC unroll 1
        for (i64 i = 0; i < count; ++i) raw[i] = read(p + i * stride);
        return raw;
    }
}

template <class S, class R> GK_INLINE void write_first(S* p, i64 stride, R raw, i64 count) {
#pragma GCC unroll 1
    for (i64 i = 0; i < count; ++i) write(p + i * stride, lane(raw, i));
}

template <class S, class O> GK_INLINE Like<Raw<S>, O> read_each(const S* p, O offsets, Like<i32, O> mask) {
    if constexpr (lanes<O> == 1) {
        return mask ? read(p + offsets) : Raw<S>{};
    } else {
        Like<Raw<S>, O> raw = {};
#pragma GCC unroll 1
        for (int i = 0; i < lanes<O>; ++i)
            if (mask[i]) raw[i] = read(p + offsets[i]);
        return raw;
    }
}

// A predicate is the machine's own form of a set of lanes, for the masked moves of an S.
#if defined(GK_AVX512)

template <class S, int N> constexpr bool has_masked_moves = N > 1;
template <class S, int N> GK_INLINE u32 predicate_of_first(i64 count) { return (1u << count) - 1; }

template <class S, class M> GK_INLINE u32 predicate_of(M mask) {
    u32 bits;
    asm("vpmovd2m %1, %0" : "=k"(bits) : "v"(pad(mask)));
    return bits;
}

template <int N, class S> GK_INLINE Vec<Raw<S>, N> read_masked(const S* p, u32 predicate) {
    using Register = Padded<Vec<Raw<S>, N>>;
    Register raw;
    asm("vmovdqu%c3 %1, %0%{%2%}%{z%}"
        : "=v"(raw) : "m"(*(const Unaligned<Register>*)p), "Yk"(predicate), "n"(8 * sizeof(S)));
    return trim<Vec<Raw<S>, N>>(raw);
}

// Without `volatile`, GCC 12 takes a function whose only stores are these for pure, and drops the call.
template <class S, class R> GK_INLINE void write_masked(S* p, R raw, u32 predicate) {
    asm volatile("vmovdqu%c3 %1, %0%{%2%}"
        : "+m"(*(Unaligned<Padded<R>>*)p) : "v"(pad(raw)), "Yk"(predicate), "n"(8 * sizeof(S)));
}

#define GK_GATHER(instruction)               \
    asm(instruction " (%2,%3,%c4), %0%{%1%}" \
        : "+&v"(raw), "+Yk"(predicate) : "r"(p), "v"(pad(offsets)), "n"(sizeof(S)) : "memory")

#elif defined(GK_AVX2)

template <class S, int N> constexpr bool has_masked_moves = N > 1 && sizeof(S) >= 4;
template <class S, class M> GK_INLINE auto predicate_of(M mask) { return pad(convert<Signed<S>>(mask)); }
template <class S, int N> GK_INLINE auto predicate_of_first(i64 count) { return predicate_of<S>(first<N>(count)); }

// A 64-bit lane moves as two 32-bit ones.
template <int N, class S, class P> GK_INLINE Vec<S, N> read_masked(const S* p, P predicate) {
    Padded<Vec<S, N>> raw;
    asm("vmaskmovps %1, %2, %0" : "=x"(raw) : "m"(*(const Unaligned<P>*)p), "x"(predicate));
    return trim<Vec<S, N>>(raw);
}

template <class S, class R, class P> GK_INLINE void write_masked(S* p, R raw, P predicate) {
    asm volatile("vmaskmovps %1, %2, %0" : "+m"(*(Unaligned<P>*)p) : "x"(pad(raw)), "x"(predicate));
}

#define GK_GATHER(instruction)             \
    asm(instruction " %1, (%2,%3,%c4), %0" \
        : "+&x"(raw), "+&x"(predicate) : "r"(p), "x"(pad(offsets)), "n"(sizeof(S)) : "memory")

#endif

}  // namespace detail

template <int N, class S> GK_INLINE Loaded<S, N> load(const S* p) {
    using namespace detail;
    return decode<S>(((const Unaligned<Vec<Raw<S>, N>>*)p)->value);
}

template <int N, class S> GK_INLINE Loaded<S, N> load(const S* p, i64 count) {
    using namespace detail;
#ifdef GK_MASKED_MOVES
    if constexpr (has_masked_moves<S, N>) return decode<S>(read_masked<N>(p, predicate_of_first<S, N>(count)));
    else
#endif
        return decode<S>(read_first<N>(p, 1, count));
}

template <int N, class S> GK_INLINE Loaded<S, N> load_where(const S* p, Vec<i32, N> mask) {
    using namespace detail;
#ifdef GK_MASKED_MOVES
    if constexpr (has_masked_moves<S, N>) return decode<S>(read_masked<N>(p, predicate_of<S>(mask)));
    else
#endif
        return decode<S>(read_each(p, iota<i32, N>(), mask));
}

// Offsets count elements, and are i32 or i64.
template <int N, class S, class O> GK_INLINE Loaded<S, N> gather(const S* p, O offsets, Vec<i32, N> mask) {
    using namespace detail;
    static_assert(lanes<O> == N);
#ifdef GK_MASKED_MOVES
    if constexpr (N >= 4 && sizeof(S) >= 4) {
        Vec<S, N> raw = {};
        auto predicate = predicate_of<S>(mask);
        if constexpr (width<O> == 32 && sizeof(S) == 4) GK_GATHER("vpgatherdd");
        else if constexpr (width<O> == 32) GK_GATHER("vpgatherdq");
        else if constexpr (sizeof(S) == 4) GK_GATHER("vpgatherqd");
        else GK_GATHER("vpgatherqq");
        return raw;
    } else
#endif
        return decode<S>(read_each(p, offsets, mask));
}

#undef GK_GATHER

template <int N, class S> GK_INLINE Loaded<S, N> load_strided(const S* p, i64 stride, i64 count) {
    using namespace detail;
    if constexpr (N >= 4)
        if (__builtin_constant_p(stride) && stride == 2 && count == N) return decode<S>(read_every_other(p, UpTo<N>{}));
    return decode<S>(count == N ? read_strided(p, stride, UpTo<N>{}) : read_first<N>(p, stride, count));
}

template <int N, class S, class V> GK_INLINE void store(S* p, V v) {
    static_assert(lanes<V> == N);
    detail::write(p, detail::encode<S>(v));
}

template <int N, class S, class V> GK_INLINE void store(S* p, V v, i64 count) {
    using namespace detail;
    static_assert(lanes<V> == N);
#ifdef GK_MASKED_MOVES
    if constexpr (has_masked_moves<S, N>) write_masked(p, encode<S>(v), predicate_of_first<S, N>(count));
    else
#endif
        write_first(p, 1, encode<S>(v), count);
}

// A store that goes around the cache, if that is wanted and the address allows it.
template <int N, class S, class V> GK_INLINE void stream(S* p, V v, bool wanted) {
    auto raw = detail::encode<S>(v);
#ifdef GK_MASKED_MOVES
    if constexpr (sizeof(raw) >= 16)
        if (__builtin_expect(wanted && u64(p) % sizeof(raw) == 0, true)) {
            asm volatile("vmovntps %1, %0" : "=m"(*(detail::Unaligned<decltype(raw)>*)p) : "v"(raw));
            return;
        }
#endif
    detail::write(p, raw);
}

// Other threads see such stores only after this.
GK_INLINE void finish_streams() {
#ifdef GK_MASKED_MOVES
    asm volatile("sfence" ::: "memory");
#endif
}

template <int N, class S, class V> GK_INLINE void store_strided(S* p, i64 stride, V v, i64 count) {
    using namespace detail;
    static_assert(lanes<V> == N);
    auto raw = encode<S>(v);
    if (count == N) write_strided(p, stride, raw, UpTo<N>{});
    else write_first(p, stride, raw, count);
}

// Kahan's summation: adds `low` to `high`, and leaves in `low` what the rounding lost.
template <int N, class T> GK_INLINE void set_aside(T* high, T* low) {
    auto before = load<N>(high), term = load<N>(low), sum = before + term, lost = term - (sum - before);
    store<N>(high, sum);
    store<N>(low, select(less(abs(lost), splat<N>(T(__builtin_inf()))), lost, splat<N>(T(0))));
}

template <int N, class T> GK_INLINE void take_back(const T* high, T* low) {
    store<N>(low, load<N>(high) + load<N>(low));
}

namespace detail {

// Lanes 0 to 3 from p, the next four from p + step, and so on.
template <int N, class S, int... I> GK_INLINE Loaded<S, N> load_quads(const S* p, i64 step, Indices<I...>) {
    if constexpr (N == 4) {
        return load<4>(p);
    } else {
        constexpr UpTo<N / 2> half;
        return shuffle<I...>(load_quads<N / 2>(p, step, half), load_quads<N / 2>(p + N / 8 * step, step, half));
    }
}

// Transposes the 4 x 4 square in each run of four lanes, which needs only the cheapest shuffles.
template <class V, int... I> GK_INLINE void transpose_quads(V (&v)[4], Indices<I...>) {
    constexpr int N = lanes<V>;
    V a = shuffle<(I / 4 * 4 + I % 4 / 2 + I % 2 * N)...>(v[0], v[1]);
    V b = shuffle<(I / 4 * 4 + I % 4 / 2 + I % 2 * N + 2)...>(v[0], v[1]);
    V c = shuffle<(I / 4 * 4 + I % 4 / 2 + I % 2 * N)...>(v[2], v[3]);
    V d = shuffle<(I / 4 * 4 + I % 4 / 2 + I % 2 * N + 2)...>(v[2], v[3]);
    v[0] = shuffle<(I / 4 * 4 + I % 2 + I % 4 / 2 * N)...>(a, c);
    v[1] = shuffle<(I / 4 * 4 + I % 2 + I % 4 / 2 * N + 2)...>(a, c);
    v[2] = shuffle<(I / 4 * 4 + I % 2 + I % 4 / 2 * N)...>(b, d);
    v[3] = shuffle<(I / 4 * 4 + I % 2 + I % 4 / 2 * N + 2)...>(b, d);
}

// N rows of four lanes, of which the first `kept` are written. With `pairs`, a lane carries two 16-bit elements.
template <int N, bool pairs, class T, class S>
GK_INLINE void transpose_piece(T* to, i64 pitch, const S* p, i64 stride, i64 kept) {
    using Lane = If<pairs, f32, S>;
    Loaded<Lane, N> v[4];
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) v[i] = load_quads<N>((const Lane*)(p + i * stride), (pairs ? 2 : 4) * stride, UpTo<N>{});
    transpose_quads(v, UpTo<N>{});
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) {
        if constexpr (!pairs) {
            if (i < kept) store<N>(to + i * pitch, v[i]);
        } else if constexpr (same<S, T>) {
            write(to + 2 * i * pitch, upper_halves(bitcast<u32>(v[i]) << 16));
            write(to + (2 * i + 1) * pitch, upper_halves(bitcast<u32>(v[i])));
        } else {
            store<N>(to + 2 * i * pitch, bitcast<f32>(bitcast<u32>(v[i]) << 16));
            store<N>(to + (2 * i + 1) * pitch, bitcast<f32>(bitcast<u32>(v[i]) & 0xffff0000));
        }
    }
}

// At least N rows. It writes whole cache lines at a time, and a last piece overlaps its neighbour.
template <int N, bool pairs, class T, class S>
GK_INLINE void transpose_many_rows(T* to, i64 pitch, const S* p, i64 stride, i64 rows, i64 columns) {
    constexpr i64 M = pairs ? 8 : 4, line = 64 / sizeof(T) < N ? N : sizeof(T) == 1 ? 32 : 64 / sizeof(T);
    for (i64 r = 0; r < rows; r += line)
        for (i64 c = 0; c < columns; c += M) {
            i64 column = c + M < columns || columns < M ? c : columns - M;
#pragma GCC unroll 2
            for (i64 next = r; next < r + line; next += N) {
                i64 row = next + N < rows ? next : rows - N;
                transpose_piece<N, pairs>(to + column * pitch + row, pitch, p + row * stride + column, stride, columns);
                if (next + N >= rows) break;
            }
        }
}

// At least N columns. With fewer than four rows, each column spills into the next.
template <int N, class T, class S, int... Quad>
GK_INLINE void transpose_few_rows(T* to, i64 pitch, const S* p, i64 stride, i64 rows, i64 columns, Indices<Quad...>) {
    for (i64 c = 0; c < columns; c += N)
        for (i64 r = 0; r < rows; r += 4) {
            i64 column = c + N < columns ? c : columns - N, row = r + 4 < rows || rows < 4 ? r : rows - 4;
            Loaded<S, N> v[4];
#pragma GCC unroll 4
            for (int i = 0; i < 4; ++i) v[i] = load<N>(p + (row + (i < rows ? i : 0)) * stride + column);
            transpose_quads(v, UpTo<N>{});
            auto put = [&](i64 first, auto... quads) { (store<4>(to + first++ * pitch + row, quads), ...); };
            (put(column + 4 * Quad, slice<4 * Quad, 1>(v[0], UpTo<4>{}), slice<4 * Quad, 1>(v[1], UpTo<4>{}),
                 slice<4 * Quad, 1>(v[2], UpTo<4>{}), slice<4 * Quad, 1>(v[3], UpTo<4>{})), ...);
        }
}

}  // namespace detail

// Copies `rows` x `columns` elements, whose columns are contiguous, to to[column * pitch + row].
template <int N, class T, class S>
GK_INLINE void load_transposed(T* to, i64 pitch, const S* p, i64 stride, i64 rows, i64 columns) {
    using namespace detail;
    i64 first_row = 0, first_column = 0;  // of what is left to copy one by one
    if constexpr (N >= 4) {
        if constexpr (same<S, bf16> || (sizeof(S) == 2 && same<S, T>))
            if (rows >= N && columns >= 8) return transpose_many_rows<N, true>(to, pitch, p, stride, rows, columns);
        // Fewer than four lanes reach into the next row or column, so the last one is left out.
        i64 whole_rows = rows - (columns < 4), whole_columns = columns - (rows < 4);
        if (whole_rows >= N && (columns >= 4 || (columns > 1 && stride >= 2))) {
            transpose_many_rows<N, false>(to, pitch, p, stride, first_row = whole_rows, columns);
        } else if (whole_columns >= N && (rows >= 4 || (rows > 1 && pitch == rows))) {
            transpose_few_rows<N>(to, pitch, p, stride, rows, first_column = whole_columns, UpTo<N / 4>{});
        }
    }
    for (i64 row = first_row; row < rows; ++row)
        for (i64 column = first_column; column < columns; ++column)
            store<1>(to + column * pitch + row, load<1>(p + row * stride + column));
}

}  // namespace gk
