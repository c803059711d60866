// The microkernel of convolutions: as that of panels.h, for rows that lie anywhere and terms that come in runs.
#pragma once

#include "panels.h"

namespace gk {

// The terms of a sum: a run of `length`, for each point of a grid. Left offsets count elements, and right ones the
// rows of a panel.
struct Terms {
    i64 length, left_start = 0, right_start = 0, left_step = 1;
    struct {
        i64 count = 1, left_step = 0, right_step = 0;
    } down, across;

    i64 left_at(i64 y, i64 x) const { return left_start + y * down.left_step + x * across.left_step; }
    i64 right_at(i64 y, i64 x) const { return right_start + y * down.right_step + x * across.right_step; }
};

// Where each row's left operand starts, and its result. If there are fewer rows, the others repeat one of them.
template <class T> struct Group {
    const T* from[GROUP];
    T* to[GROUP];
    i64 rows;
};

namespace detail {

// Columns `begin` to `end`, W vectors at a time. A single vector may be short.
// In a `depthwise` product each column has a left operand of its own, and a run has one term.
template <int R, int W, bool depthwise, class T>
GK_SHARED void multiply_columns(
    const Group<T>& group, const Terms& terms, const Band<T>& band, i64 begin, i64 end, bool adds
) {
    constexpr int N = LANES<T>;
    using V = Vec<T, N>;
    const Terms& t = terms;
    const T* from[R];
    GK_UNROLLED for (int i = 0; i < R; ++i) from[i] = group.from[i];
    for (i64 column = begin; column < end; column += W * N) {
        const i64 count = least(N, end - column), within = W == 1 ? column % PANEL<T> : 0;
        const T* panel = band.panels + (column - within) * band.depth + within;
        V sums[R][W];
        GK_UNROLLED for (int i = 0; i < R; ++i) {
            __builtin_prefetch(group.to[i] + column, 1);
            GK_UNROLLED for (int j = 0; j < W; ++j) sums[i][j] = V{};
        }
        for (i64 y = 0; y < t.down.count; ++y) {
            for (i64 x = 0; x < t.across.count; ++x) {
                const T *b = panel + t.right_at(y, x) * PANEL<T>, *last = b + (depthwise ? 1 : t.length) * PANEL<T>;
#pragma GCC unroll 2
                for (i64 at = t.left_at(y, x) + depthwise * column; b < last; at += t.left_step, b += PANEL<T>) {
                    V weights[W];
                    GK_UNROLLED for (int j = 0; j < W; ++j) weights[j] = in_register(load<N>(b + j * N));
                    GK_UNROLLED for (int i = 0; i < R; ++i) {
                        GK_UNROLLED for (int j = 0; j < W; ++j) {
                            const T* a = from[i] + at;
                            if constexpr (!depthwise) sums[i][j] = add_scaled(sums[i][j], *a, weights[j]);
                            else if constexpr (W == 1) sums[i][j] = fma(load<N>(a, count), weights[j], sums[i][j]);
                            else sums[i][j] = fma(load<N>(a + j * N), weights[j], sums[i][j]);
                        }
                    }
                }
            }
        }
        const i64 rows = group.rows;
        GK_UNROLLED for (int i = 0; i < R; ++i) {
            if (i == rows) break;
            GK_UNROLLED for (int j = 0; j < W; ++j)
                finish(group.to[i] + column + j * N, sums[i][j], W == 1 ? count : N, adds);
        }
    }
}

}  // namespace detail

// Sets a group's results to the sum of the terms, or adds that to them.
template <bool depthwise = false, class T>
GK_INLINE void multiply_group(const Group<T>& group, const Terms& terms, const Band<T>& band, bool adds) {
    using namespace detail;
    const i64 whole = band.columns / PANEL<T> * PANEL<T>;
    if (group.rows > 4) multiply_columns<GROUP, 2, depthwise>(group, terms, band, 0, whole, adds);
    else multiply_columns<4, 2, depthwise>(group, terms, band, 0, whole, adds);
    if (whole < band.columns) multiply_columns<GROUP, 1, depthwise>(group, terms, band, whole, band.columns, adds);
}

}  // namespace gk
