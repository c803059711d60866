// Large matrix products, one slab of the result at a time: some rows by some columns, which fit in a core's cache.
//
// A thread packs the weights of its columns, and streams them from its second-level cache past a few rows of the left
// operand, which stay in the first. An element's bits depend neither on its slab nor on the number of threads.
// Nothing here is inlined into a kernel.
#pragma once

#include "parallel.h"
#include "product.h"

#define GK_SHARED static __attribute__((noinline, noclone))
#define GK_UNROLLED _Pragma("GCC unroll 16")

namespace gk {

template <class T> constexpr int LANES = detail::register_bytes / sizeof(T);
// Sums for a group of rows by a panel of columns stay in registers.
constexpr i64 GROUP = 6;
template <class T> constexpr i64 PANEL = 2 * LANES<T>;
// No chain of multiply-adds is longer, which bounds the rounding error of a product of any depth.
constexpr i64 LONGEST_CHAIN = 768;
// The rows of a left operand that are copied at a time, where it cannot be read as it is.
constexpr i64 COPIED_ROWS = 48;

GK_INLINE i64 ceil_div(i64 a, i64 b) { return (a + b - 1) / b; }

struct Slab {
    i64 top, left, rows, columns;
};

// The slabs of shares `begin` to `end` among some equal ones. They go down one band of columns after another.
template <class T> struct Slabs : Slab {
    i64 all_rows, all_columns, most_rows, bands, band = -1, bottom = 0, start, stop;

    __attribute__((noinline))
    Slabs(i64 height, i64 width, i64 tallest, i64 widest, i64 begin, i64 end, i64 shares)
        : Slab{}, all_rows(height), all_columns(width), most_rows(tallest) {
        const i64 panels = ceil_div(width, PANEL<T>), units = panels * ceil_div(height, GROUP);
        // Threads that share a band both pack it, which few rows do not repay.
        constexpr i64 fewest_shared = 256;
        const i64 teams = ceil_div(shares, most(1, height / fewest_shared));
        bands = least(panels, ceil_div(ceil_div(width, widest), teams) * teams);
        start = units * begin / shares;
        stop = units * end / shares;
    }

    __attribute__((noinline)) bool next() {
        const i64 panels = ceil_div(all_columns, PANEL<T>), groups = ceil_div(all_rows, GROUP);
        for (top += rows; top >= bottom;) {
            if (++band == bands) return false;
            const i64 first = panels * band / bands, count = panels * (band + 1) / bands - first;
            auto row_at = [&](i64 unit) { return least(all_rows, ceil_div(most(0, unit - first * groups), count) * GROUP); };
            top = row_at(start), bottom = row_at(stop);
            left = first * PANEL<T>, columns = least(count * PANEL<T>, all_columns - left);
        }
        rows = least(bottom - top, ceil_div(bottom - top, ceil_div(bottom - top, most_rows) * GROUP) * GROUP);
        return true;
    }
};

template <class S> struct Matrix {
    const S* first;
    i64 row_step, column_step;
};

// A thread's copy of the weights of one band: panel after panel, each with a row for every step along the depth.
template <class T> struct Packed {
    T* panels;
    i64 left = -1, start = -1;
};

namespace detail {

// The terms of a sum: `length` of them in a row, for each point of a grid of taps.
struct Terms {
    i64 length, left_start = 0, right_start = 0, left_step = 1;
    struct {
        i64 count = 1, left_step = 0, right_step = 0;
    } down, across;
};

template <class T> struct Group {
    const T* from[GROUP];  // where there are fewer rows, the last is repeated
    T* to[GROUP];
    i64 rows;
};

// One panel of a group. A single vector may be short. `by_lanes`, each column has a left operand of its own.
template <int R, int W, bool by_lanes, class T>
GK_SHARED void multiply_group(const Group<T>& group, const Terms& terms, const T* panel, i64 column, i64 count, bool adds) {
    constexpr int N = LANES<T>;
    using V = Vec<T, N>;
    const i64 step = terms.left_step;
    V sums[R][W];
    const T* from[R];
    GK_UNROLLED for (int i = 0; i < R; ++i) {
        from[i] = group.from[i] + terms.left_start + (by_lanes ? column : 0);
        __builtin_prefetch(group.to[i] + column, 1);
        GK_UNROLLED for (int j = 0; j < W; ++j) sums[i][j] = V{};
    }
    for (i64 y = 0; y < terms.down.count; ++y) {
        for (i64 x = 0; x < terms.across.count; ++x) {
            const T* b = panel + (terms.right_start + y * terms.down.right_step + x * terms.across.right_step) * PANEL<T>;
            i64 at = y * terms.down.left_step + x * terms.across.left_step;
#pragma GCC unroll 2
            for (const T* end = b + (by_lanes ? 1 : terms.length) * PANEL<T>; b < end; at += step, b += PANEL<T>) {
                V weights[W];
                GK_UNROLLED for (int j = 0; j < W; ++j) weights[j] = in_register(load<N>(b + j * N));
                GK_UNROLLED for (int i = 0; i < R; ++i) {
                    GK_UNROLLED for (int j = 0; j < W; ++j) {
                        if constexpr (!by_lanes) sums[i][j] = add_scaled(sums[i][j], from[i][at], weights[j]);
                        else if constexpr (W == 1) sums[i][j] = fma(load<N>(from[i] + at, count), weights[j], sums[i][j]);
                        else sums[i][j] = fma(load<N>(from[i] + at + j * N), weights[j], sums[i][j]);
                    }
                }
            }
        }
    }
    const i64 rows = group.rows;
    GK_UNROLLED for (int i = 0; i < R; ++i) {
        if (i == rows) break;
        T* c = group.to[i] + column;
        if (W == 1 && count < N) {
            store<N>(c, adds ? load<N>(c, count) + sums[i][0] : sums[i][0], count);
        } else {
            GK_UNROLLED for (int j = 0; j < W; ++j) store<N>(c + j * N, adds ? load<N>(c + j * N) + sums[i][j] : sums[i][j]);
        }
    }
}

// All the columns of a group. A panel has `depth` rows.
template <bool by_lanes, class T>
GK_SHARED void multiply_band(const Group<T>& group, const Terms& terms, const T* panels, i64 depth, i64 columns, bool adds) {
    constexpr int N = LANES<T>;
    const auto whole = group.rows > 4 ? multiply_group<GROUP, 2, by_lanes, T> : multiply_group<4, 2, by_lanes, T>;
    i64 column = 0;
    for (; column + 2 * N <= columns; column += 2 * N, panels += depth * 2 * N)
        whole(group, terms, panels, column, 2 * N, adds);
    for (; column < columns; column += N, panels += N)
        multiply_group<GROUP, 1, by_lanes>(group, terms, panels, column, least(N, columns - column), adds);
}

// to[place(column) * pitch + row] = from[row * step + column], where columns run through `taps` for each channel, and
// places through `channels` for each tap.
template <class T, class S>
GK_SHARED void copy_turned(T* to, i64 pitch, const S* from, i64 step, i64 rows, i64 columns, i64 taps, i64 channels) {
    constexpr int N = LANES<T>;
    const i64 next_tap = channels * pitch, next_channel = pitch - (taps - 1) * next_tap;
    for (i64 row = 0; row < rows; row += N) {
        const S* source = from + row * step;
        const i64 count = least(N, rows - row);
        T* place = to + row;
        for (i64 column = 0, tap = 0; column < columns; column += N) {
            const i64 length = least(N, columns - column);
            Vec<T, N> square[N];
            if (count == N && length == N) {
                GK_UNROLLED for (int i = 0; i < N; ++i) square[i] = load<N>(source + i * step + column);
                if (column % (64 / sizeof(S)) == 0) {
                    GK_UNROLLED for (int i = 0; i < N; ++i) __builtin_prefetch(source + (i + N) * step + column, 0, 2);
                }
            } else {
                Vec<T, N> short_rows[N];
                for (int i = 0; i < N; ++i) short_rows[i] = i < count ? load<N>(source + i * step + column, length) : Vec<T, N>{};
                GK_UNROLLED for (int i = 0; i < N; ++i) square[i] = short_rows[i];
            }
            transpose<N>(square);
            GK_UNROLLED for (int i = 0; i < N; ++i) {
                if (i == length) break;
                store<N>(place, square[i]);
                const bool wraps = ++tap == taps;
                place += wraps ? next_channel : next_tap;
                tap = wraps ? 0 : tap;
            }
        }
    }
}

// Copies a matrix into rows of `pitch`, with zeros up to a whole vector. Each further panel starts `panel_step` later.
template <class T, class S> GK_SHARED void copy_rows(T* to, i64 pitch, i64 panel_step, Matrix<S> from, i64 rows, i64 columns) {
    constexpr int N = LANES<T>;
    if (from.column_step != 1 && from.row_step == 1) {
        for (i64 column = 0; column < columns; column += PANEL<T>, to += panel_step) {
            const i64 count = least(PANEL<T>, columns - column);
            copy_turned(to, pitch, from.first + column * from.column_step, from.column_step, count, rows, 1, rows);
        }
        return;
    }
    for (i64 row = 0; row < rows; ++row) {
        const S* source = from.first + row * from.row_step;
        T* place = to + row * pitch;
        i64 column = 0;
        for (; from.column_step == 1 && column + 2 * N <= columns; column += 2 * N, place += panel_step) {
            __builtin_prefetch(source + 4 * from.row_step + column, 0, 2);
            store<N>(place, load<N>(source + column));
            store<N>(place + N, load<N>(source + column + N));
        }
        for (; column < columns; column += N) {
            const auto values = load_strided<N>(source + column * from.column_step, from.column_step, least(N, columns - column));
            store<N>(place, values);
            place += column % (2 * N) ? panel_step - N : N;
        }
    }
}

template <class S> GK_INLINE Matrix<S> from_on(Matrix<S> m, i64 row, i64 column) {
    return {m.first + row * m.row_step + column * m.column_step, m.row_step, m.column_step};
}

}  // namespace detail

// to = the slab of a @ b, with the depth in slices. The weights are packed again unless one slice has them all.
// Rows of `a` that are narrow in type, or not contiguous, go through `spare`.
template <class T, class S>
GK_SHARED void multiply_slab(
    T* to, i64 pitch, const Slabs<T>& slab, Matrix<S> a, Matrix<S> b, i64 depth, i64 slice, Packed<T>& packed, T* spare
) {
    using namespace detail;
    a = from_on(a, slab.top, 0), b = from_on(b, 0, slab.left);
    const bool in_place = same<S, T> && a.column_step == 1;
    const i64 at_once = in_place ? slab.rows : COPIED_ROWS;
    for (i64 start = 0; start == 0 || start < depth; start += most(1, slice)) {
        const i64 length = least(slice, depth - start), chains = most(1, ceil_div(length, LONGEST_CHAIN));
        if (packed.left != slab.left || packed.start != start)
            copy_rows(packed.panels, PANEL<T>, length * PANEL<T>, from_on(b, start, 0), length, slab.columns);
        packed.left = slab.left, packed.start = start;
        for (i64 top = 0; top < slab.rows; top += at_once) {
            const i64 rows = least(at_once, slab.rows - top), spare_pitch = ceil_div(length, PANEL<T>) * PANEL<T> + LANES<T>;
            if (!in_place) copy_rows(spare, spare_pitch, PANEL<T>, from_on(a, top, start), rows, length);
            const T* first = in_place ? (const T*)from_on(a, top, start).first : spare;
            const i64 step = in_place ? a.row_step : spare_pitch;
            for (i64 row = 0; row < rows; row += GROUP) {
                Group<T> group;
                group.rows = least(GROUP, rows - row);
                for (i64 i = 0; i < GROUP; ++i) {
                    group.from[i] = first + (row + least(i, group.rows - 1)) * step;
                    group.to[i] = to + (top + row + i) * pitch;
                }
                for (i64 chain = 0; chain < chains; ++chain) {
                    const i64 begin = length * chain / chains, end = length * (chain + 1) / chains;
                    multiply_band<false>(group, {end - begin, begin, begin}, packed.panels, length, slab.columns, start + begin > 0);
                }
            }
        }
    }
}

}  // namespace gk

#undef GK_UNROLLED
#undef GK_SHARED
