// The products of a kernel that works in tiles.
#pragma once
#include "parallel.h"
#include "product.h"

namespace gk {

// Tiles add up in a sum of their own for this long, which bounds the rounding error of a strip of any length.
constexpr i64 TILES_PER_RUN = 64;

template <class T> static void clear(T* to, i64 count) { __builtin_memset(to, 0, count * sizeof(T)); }

// total[m, n] += left[rows, m].T @ right[rows, n], for the tile at `step` of a strip's `steps`, by way of `run`.
template <class T>
static void product_across(
    T* total, T* run, const T* left, const T* right, i64 rows, i64 m, i64 n, i64 step, i64 steps, Ahead* ahead
) {
    product(run, n, left, 1, m, right, n, m, rows, n, step % TILES_PER_RUN != 0, ahead);
    if ((step + 1) % TILES_PER_RUN == 0 || step + 1 == steps)
        for (i64 i = 0; i < m * n; ++i) total[i] += run[i];
}

}  // namespace gk
