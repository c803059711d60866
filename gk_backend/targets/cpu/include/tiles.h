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

template <class T> struct Matrices {
    const T* first;
    i64 step, row_step, column_step;
};

// c[i] = a[i] @ b[i] for `count` small matrices. One of b whose rows are not contiguous goes through `spare`.
template <class T>
static void product_for_each(
    T* c, Matrices<T> a, Matrices<T> b, T* spare, i64 count, i64 m, i64 k, i64 n, Ahead* ahead
) {
    constexpr int N = detail::register_bytes / sizeof(T);
    const bool copies = b.column_step != 1;
    for (; count > 0; --count, c += m * n, a.first += a.step, b.first += b.step) {
        if (copies && b.row_step == 1) load_transposed<N>(spare, n, b.first, b.column_step, n, k);
        else if (copies) pack(spare, b.first, b.row_step, b.column_step, k, n);
        const T* right = copies ? spare : b.first;
        product(c, n, a.first, a.row_step, a.column_step, right, copies ? n : b.row_step, m, k, n, false, ahead);
    }
}

}  // namespace gk
