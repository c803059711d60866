// Matrix products of tiles that sit in a core's caches. An element is a chain of fused multiply-adds along the depth,
// starting from zero, so its bits depend neither on the tile's size nor on its place there.
//
// Sizes are run-time values and nothing here is inlined into a kernel: a library builds four small loops, once.
#pragma once

#include "memory.h"

#define GK_SHARED static __attribute__((noinline, noclone))
#define GK_UNROLLED _Pragma("GCC unroll 8")

namespace gk {

namespace detail {

#if defined(GK_AVX512)
constexpr int register_bytes = 64;
#elif defined(GK_AVX2)
constexpr int register_bytes = 32;
#else
constexpr int register_bytes = 16;
#endif

// GCC would otherwise load the value again in each instruction that uses it.
template <class V> GK_INLINE V in_register(V v) {
#ifdef GK_AVX2
    asm("" : "+v"(v));
#endif
    return v;
}

template <class T> struct Product {
    T* c;
    i64 c_step;
    const T* a;
    i64 a_row_step, a_depth_step;
    const T* b;
    i64 b_step, depth;
    bool adds;
};

// Rows `start` to `end` of a panel of `columns`, in blocks of R rows by W vectors that stay in registers.
// The last of several vectors overlaps its neighbour; a lone one is masked. A last block repeats its last row.
template <int N, int R, int W, class T>
GK_SHARED void multiply_panel(const Product<T>& p, i64 start, i64 end, i64 columns) {
    using V = Vec<T, N>;
    const i64 offsets[3] = {0, W == 2 ? columns - N : N, columns - N};
    const bool masked = W == 1 && columns < N;
    for (i64 row = start; row < end; row += R) {
        const T* a[R];
        V sums[R][W];
        GK_UNROLLED for (int i = 0; i < R; ++i) {
            a[i] = p.a + (row + i < end ? row + i : end - 1) * p.a_row_step;
            GK_UNROLLED for (int j = 0; j < W; ++j) sums[i][j] = V{};
        }
        const T* b = p.b;
        for (i64 left = p.depth, along = 0; left > 0; --left, along += p.a_depth_step, b += p.b_step) {
            V weights[W];
            GK_UNROLLED for (int j = 0; j < W; ++j)
                weights[j] = in_register(masked ? load<N>(b, columns) : load<N>(b + offsets[j]));
            GK_UNROLLED for (int i = 0; i < R; ++i) {
                V factor = splat<N>(a[i][along]);
                GK_UNROLLED for (int j = 0; j < W; ++j) sums[i][j] = fma(factor, weights[j], sums[i][j]);
            }
        }
        T* c = p.c + row * p.c_step;
        const i64 c_step = p.c_step;
        const bool adds = p.adds;
        GK_UNROLLED for (int i = 0; i < R; ++i, c += c_step) {
            if (row + i >= end) break;
            if (masked) {
                store<N>(c, adds ? load<N>(c, columns) + sums[i][0] : sums[i][0], columns);
                continue;
            }
            // All loads come before the stores, so that overlapping lanes are added to once.
            if (adds) GK_UNROLLED for (int j = 0; j < W; ++j) sums[i][j] += load<N>(c + offsets[j]);
            GK_UNROLLED for (int j = 0; j < W; ++j) store<N>(c + offsets[j], sums[i][j]);
        }
    }
}

// Every block has the eight independent sums that keep two FMA units busy, and fits in sixteen registers.
template <int N, class T> GK_INLINE void multiply(Product<T> p, i64 m, i64 n) {
    if (n <= N) {
        if (n > 0) multiply_panel<N, 8, 1>(p, 0, m, n);
        return;
    }
    // Blocks of six rows, then up to two of four, cover any even number from four on.
    const i64 spare = (m + m % 2) % 6, tall = spare == 0 ? m : m + m % 2 - (spare == 4 ? 4 : 8);
    const i64 split = tall > 0 ? tall : 0;
    for (; n > 0; n -= 2 * N, p.b += 2 * N, p.c += 2 * N) {
        if (n > 2 * N && n <= 3 * N) return multiply_panel<N, 4, 3>(p, 0, m, n);
        const i64 columns = n < 2 * N ? n : 2 * N;
        if (split > 0) multiply_panel<N, 6, 2>(p, 0, split, columns);
        if (split < m) multiply_panel<N, 4, 2>(p, split, m, columns);
    }
}

}  // namespace detail

// c[m, n] = a[m, k] @ b[k, n], or c += that. a has any two steps; the rows of b and c are contiguous.
template <class T>
GK_SHARED void product(
    T* c, i64 c_step, const T* a, i64 a_row_step, i64 a_depth_step, const T* b, i64 b_step, i64 m, i64 k, i64 n,
    bool adds
) {
    detail::Product<T> operands = {c, c_step, a, a_row_step, a_depth_step, b, b_step, k, adds};
    detail::multiply<detail::register_bytes / sizeof(T)>(operands, m, n);
}

// Copies a matrix with any steps into contiguous rows of n elements.
template <class T> GK_SHARED void pack(T* to, const T* from, i64 row_step, i64 column_step, i64 rows, i64 n) {
    for (i64 row = 0; row < rows; ++row)
        for (i64 column = 0; column < n; ++column) to[row * n + column] = from[row * row_step + column * column_step];
}

}  // namespace gk

#undef GK_UNROLLED
#undef GK_SHARED
