// The microkernel of large products: a group of rows times a panel of packed weights, with the sums in registers.
#pragma once

#include "parallel.h"
#include "product.h"

namespace gk {

template <class T> constexpr int LANES = detail::register_bytes / sizeof(T);
// The rows of a group, and the columns of a panel.
constexpr i64 GROUP = 6;
template <class T> constexpr i64 PANEL = 2 * LANES<T>;
// Longer sums are taken in parts, which keeps their rounding error as small as a library's.
constexpr i64 LONGEST_CHAIN = 768;

GK_INLINE i64 ceil_div(i64 a, i64 b) { return (a + b - 1) / b; }

// A band of columns: panel after panel, each with `depth` rows.
template <class T> struct Band {
    const T* panels;
    i64 depth, columns;
};

namespace detail {

// Fetching one line in this many steps does not slow a product.
constexpr i64 STEPS_PER_FETCH = 16;

// Sets `count` elements to their sums, or adds those to them.
template <class T> GK_INLINE void finish(T* to, Vec<T, LANES<T>> sums, i64 count, bool adds) {
    constexpr int N = LANES<T>;
    if (count < N) store<N>(to, adds ? load<N>(to, count) + sums : sums, count);
    else store<N>(to, adds ? load<N>(to) + sums : sums);
}

// R rows times W vectors of a panel, of which a single one may have only `count` columns.
template <int R, int W, class T>
GK_INLINE void multiply_tile(T* to, i64 pitch, const T* a, i64 step, const T* b, i64 length, i64 count, bool adds) {
    constexpr int N = LANES<T>;
    Vec<T, N> sums[R][W];
    GK_UNROLLED for (int i = 0; i < R; ++i) {
        __builtin_prefetch(to + i * pitch, 1);
        GK_UNROLLED for (int j = 0; j < W; ++j) sums[i][j] = Vec<T, N>{};
    }
    // Two pointers reach six rows with the scales that x86 has. GCC would keep six, and run out of registers.
    const T* lower = R > 3 ? a + 3 * step : a;
    asm("" : "+r"(lower));
    for (const T* last = b + length * PANEL<T>; b < last; b += PANEL<T>, ++a, ++lower) {
        Vec<T, N> weights[W];
        GK_UNROLLED for (int j = 0; j < W; ++j) weights[j] = in_register(load<N>(b + j * N));
        GK_UNROLLED for (int i = 0; i < R; ++i) {
            const T factor = (i < 3 ? a : lower)[i % 3 * step];
            GK_UNROLLED for (int j = 0; j < W; ++j) sums[i][j] = add_scaled(sums[i][j], factor, weights[j]);
        }
    }
    auto finish_all = [&](i64 count, bool adds) __attribute__((always_inline)) {
        GK_UNROLLED for (int i = 0; i < R; ++i) {
            GK_UNROLLED for (int j = 0; j < W; ++j) finish(to + i * pitch + j * N, sums[i][j], count, adds);
        }
    };
    // Each case gets its own straight code. Several vectors are always whole.
    if (!adds && count == N) finish_all(N, false);
    else if (W > 1) finish_all(N, true);
    else finish_all(count, adds);
}

// Rows `begin` to `end`, R at a time.
template <int R, class T>
GK_SHARED void multiply_groups(
    T* to, i64 pitch, const T* a, i64 step, i64 begin, i64 end, const Band<T>& given, bool adds, Ahead& ahead
) {
    constexpr int N = LANES<T>;
    const Band<T> band = given;
    const i64 chain = ceil_div(band.depth, most(1, ceil_div(band.depth, LONGEST_CHAIN)));
    for (i64 row = begin; row < end; row += R) {
        i64 start = 0;
        do {
            const i64 length = least(chain, band.depth - start);
            const T *left = a + row * step + start, *panel = band.panels + start * PANEL<T>;
            T* c = to + row * pitch;
            i64 columns = band.columns;
            for (; columns >= PANEL<T>; columns -= PANEL<T>, c += PANEL<T>, panel += band.depth * PANEL<T>) {
                ahead.fetch(length / STEPS_PER_FETCH + 1);
                multiply_tile<R, 2>(c, pitch, left, step, panel, length, N, adds || start > 0);
            }
            for (; columns > 0; columns -= N, c += N, panel += N)
                multiply_tile<R, 1>(c, pitch, left, step, panel, length, least(N, columns), adds || start > 0);
        } while ((start += chain) < band.depth);
    }
}

}  // namespace detail

// `rows` contiguous rows of `a`, which lie `step` apart, times a band. Sets the results, or adds to them.
template <class T>
GK_INLINE void multiply_rows(T* to, i64 pitch, const T* a, i64 step, i64 rows, Band<T> band, bool adds, Ahead& ahead) {
    // Groups of six rows, then up to two of four, cover any even number from four on.
    const i64 even = rows < 4 ? 0 : rows - rows % 2, in_sixes = even - (GROUP - even % GROUP) % GROUP * 2;
    detail::multiply_groups<GROUP>(to, pitch, a, step, 0, in_sixes, band, adds, ahead);
    detail::multiply_groups<4>(to, pitch, a, step, in_sixes, even, band, adds, ahead);
    detail::multiply_groups<1>(to, pitch, a, step, even, rows, band, adds, ahead);
}

}  // namespace gk
