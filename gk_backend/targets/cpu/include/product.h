// Matrix products of tiles that sit in a core's caches. An element is a chain of fused multiply-adds along the depth,
// starting from zero, so its bits depend neither on the tile's size nor on its place there.
//
// Sizes are run-time values and nothing here is inlined into a kernel: a library builds five small loops, once.
#pragma once

#include "memory.h"

#define GK_SHARED static __attribute__((noinline, noclone))
#define GK_UNROLLED _Pragma("GCC unroll 16")

namespace gk {

// Stretches of memory that will be needed soon. A product fetches them bit by bit, while it leaves memory idle.
struct Ahead {
    struct Stretch {
        const void *at, *end;
    } *next, *last;

    void fetch(i64 lines) {
        if (next == last) return;
        const char *at = (const char*)next->at, *end = (const char*)next->end;
        for (; lines > 0 && at < end; --lines, at += 64) __builtin_prefetch(at, 0, 2);
        next->at = at;
        next += at >= end;
    }
};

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

// NEON multiplies by one lane, which spares its arithmetic units a broadcast.
template <class V> GK_INLINE V add_scaled(V sum, Element<V> factor, V v) {
#ifdef GK_NEON
    if constexpr (holds<V, f32>) asm("fmla %0.4s, %1.4s, %2.s[0]" : "+w"(sum) : "w"(v), "w"(factor));
    else asm("fmla %0.2d, %1.2d, %2.d[0]" : "+w"(sum) : "w"(v), "w"(factor));
    return sum;
#else
    return fma(all<V>(factor), v, sum);
#endif
}

// Memory delivers a line in about the time of this many steps along the depth.
constexpr i64 STEPS_PER_LINE = 5;

template <class T> struct Product {
    T* c;
    i64 c_step;
    const T* a;
    i64 a_row_step, a_depth_step;
    const T* b;
    i64 b_step, depth;
    bool adds;
    Ahead* ahead;
};

// Rows `start` to `end` of a panel of `columns`, in blocks of R rows by W vectors that stay in registers.
// The last of several vectors overlaps its neighbour; a lone one may be masked. A last block repeats its last row.
template <int N, int R, int W, bool masked = false, class T>
GK_SHARED void multiply_panel(const Product<T>& p, i64 start, i64 end, i64 columns) {
    using V = Vec<T, N>;
    const i64 across[3] = {0, W == 2 ? columns - N : N, columns - N};
    i64 down[R];
    GK_UNROLLED for (int i = 0; i < R; ++i) down[i] = i * p.a_row_step;
    for (i64 row = start; row < end; row += R) {
        const i64 rows = end - row;
        if (rows < R) {
            GK_UNROLLED for (int i = 1; i < R; ++i) down[i] = i < rows ? down[i] : down[i - 1];
        }
        if (p.ahead) p.ahead->fetch(p.depth / STEPS_PER_LINE + 1);
        V sums[R][W];
        GK_UNROLLED for (int i = 0; i < R; ++i) {
            GK_UNROLLED for (int j = 0; j < W; ++j) sums[i][j] = V{};
        }
        const T *a = p.a + row * p.a_row_step, *b = p.b;
        for (i64 left = p.depth; left > 0; --left, a += p.a_depth_step, b += p.b_step) {
            V weights[W];
            GK_UNROLLED for (int j = 0; j < W; ++j)
                weights[j] = in_register(masked ? load<N>(b, columns) : load<N>(b + across[j]));
            GK_UNROLLED for (int i = 0; i < R; ++i) {
                GK_UNROLLED for (int j = 0; j < W; ++j) sums[i][j] = add_scaled(sums[i][j], a[down[i]], weights[j]);
            }
        }
        T* c = p.c + row * p.c_step;
        const i64 c_step = p.c_step;
        const bool adds = p.adds;
        GK_UNROLLED for (int i = 0; i < R; ++i, c += c_step) {
            if (i == rows) break;
            if constexpr (masked) {
                store<N>(c, adds ? load<N>(c, columns) + sums[i][0] : sums[i][0], columns);
            } else {
                if (adds) {  // before any store, so that overlapping lanes are added to once
                    GK_UNROLLED for (int j = 0; j < W; ++j) sums[i][j] += load<N>(c + across[j]);
                }
                GK_UNROLLED for (int j = 0; j < W; ++j) store<N>(c + across[j], sums[i][j]);
            }
        }
    }
}

// Rows that lie a large power of two apart compete for a few sets of the first-level cache.
template <class T> GK_INLINE bool crowds_the_cache(const Product<T>& p) {
    constexpr i64 cache_bytes = 32 << 10;
    return p.depth * (p.b_step & -p.b_step) * i64(sizeof(T)) > cache_bytes;
}

// Every block has the eight independent sums that keep two FMA units busy, and fits in sixteen registers.
template <int N, class T> GK_INLINE void multiply(Product<T> p, i64 m, i64 n) {
    if (n <= 0) return;
    if (n < N) return multiply_panel<N, 8, 1, true>(p, 0, m, n);
    if (n == N) return multiply_panel<N, 8, 1>(p, 0, m, n);
    // Blocks of six rows, then up to two of four, cover any even number from four on.
    const i64 even = m + m % 2, in_fours = even % 6 == 4 ? 4 : 8;
    const i64 in_sixes = even % 6 == 0 ? m : even > in_fours ? even - in_fours : 0;
    constexpr i64 deepest_copy = 512, fewest_readers = 32;
    Vec<T, N> copy[deepest_copy][2];
    const bool copies = m >= fewest_readers && p.depth <= deepest_copy && crowds_the_cache(p);
    for (; n > 0; n -= 2 * N, p.b += 2 * N, p.c += 2 * N) {
        if (n > 2 * N && n <= 3 * N) return multiply_panel<N, 4, 3>(p, 0, m, n);
        const i64 columns = n < 2 * N ? n : 2 * N;
        Product<T> panel = p;
        if (copies && columns == 2 * N) {
            for (i64 row = 0; row < p.depth; ++row) {
                copy[row][0] = load<N>(p.b + row * p.b_step);
                copy[row][1] = load<N>(p.b + row * p.b_step + N);
            }
            panel.b = (const T*)copy;
            panel.b_step = 2 * N;
        }
        if (in_sixes > 0) multiply_panel<N, 6, 2>(panel, 0, in_sixes, columns);
        if (in_sixes < m) multiply_panel<N, 4, 2>(panel, in_sixes, m, columns);
    }
}

}  // namespace detail

// c[m, n] = a[m, k] @ b[k, n], or c += that. a has any two steps; the rows of b and c are contiguous.
template <class T>
GK_SHARED void product(
    T* c, i64 c_step, const T* a, i64 a_row_step, i64 a_depth_step, const T* b, i64 b_step, i64 m, i64 k, i64 n,
    bool adds, Ahead* ahead = nullptr
) {
    detail::Product<T> operands = {c, c_step, a, a_row_step, a_depth_step, b, b_step, k, adds, ahead};
    detail::multiply<detail::register_bytes / sizeof(T)>(operands, m, n);
}

// Copies a matrix with any steps into contiguous rows of n elements.
template <class T> GK_SHARED void pack(T* to, const T* from, i64 row_step, i64 column_step, i64 rows, i64 n) {
    for (i64 row = 0; row < rows; ++row)
        for (i64 column = 0; column < n; ++column) to[row * n + column] = from[row * row_step + column * column_step];
}

}  // namespace gk
