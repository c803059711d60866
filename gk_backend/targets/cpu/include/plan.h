// A stable counting sort of an index's positions, which also checks its bounds.
#pragma once
#include "parallel.h"

namespace gk {

template <class I> GK_INLINE i64 row_of(I index, i64 wrap) { return index + (index < 0 ? wrap : 0); }

template <class I> GK_INLINE bool is_sorted(const I* index, i64 edges) {
    for (i64 begin = 1; begin < edges; begin += 256) {
        bool falls = false;
        for (i64 e = begin; e < least(begin + 256, edges); ++e) falls |= index[e] < index[e - 1];
        if (falls) return false;
    }
    return true;
}

template <class I, class O> static void plan_sorted(const I* index, i64 edges, i64 rows, O* offsets, O* order) {
    for (i64 row = 0; row <= rows; ++row) offsets[row] = 0;
    for (i64 e = 0; e < edges; ++e) offsets[index[e] + 1] = e + 1, order[e] = e;
    for (i64 row = 0; row < rows; ++row) offsets[row + 1] = most(offsets[row + 1], offsets[row]);
}

// Places the edges of rows [low, high). Threads that shared out the edges instead would share cache lines of `order`.
template <class I, class O>
static void place(const I* index, i64 edges, i64 wrap, i64 low, i64 high, O* cursor, O* order) {
    constexpr i64 BLOCK = 512;
    O mine[BLOCK];
    for (i64 begin = 0; begin < edges; begin += BLOCK) {
        i64 found = 0, end = least(begin + BLOCK, edges);
        for (i64 e = begin; e < end; ++e) {
            mine[found] = e;
            found += u64(row_of(index[e], wrap) - low) < u64(high - low);
        }
        for (i64 i = 0; i < found; ++i) order[cursor[row_of(index[mine[i]], wrap)]++] = mine[i];
    }
}

// Returns the position of an index that is out of range, or -1. `wrap` is added to negative indices.
template <class I, class O>
static i64 plan(const I* index, i64 edges, i64 rows, i64 wrap, O* offsets, O* order, i64 threads) {
    if (!edges || (index[0] >= 0 && index[edges - 1] < rows && is_sorted(index, edges)))
        return plan_sorted(index, edges, rows, offsets, order), -1;
    // Each row's cursor sits one place on, where it ends up as the next row's offset.
    O* cursor = offsets + 1;
    for (i64 row = 0; row <= rows; ++row) offsets[row] = 0;
    for (i64 e = 0; e < edges; ++e) {
        u64 row = row_of(index[e], wrap);
        if (row >= u64(rows)) return e;
        ++cursor[row];
    }
    constexpr i64 MOST_SHARES = 16;
    i64 shares = most(1, least(least(threads, MOST_SHARES), edges >> 14));
    i64 first_row[MOST_SHARES + 1] = {}, share = 0, start = 0;
    for (i64 row = 0; row < rows; ++row) {
        while (share + 1 < shares && start * shares >= edges * (share + 1)) first_row[++share] = row;
        i64 count = cursor[row];
        cursor[row] = start;
        start += count;
    }
    while (share < shares) first_row[++share] = rows;
    parallel(shares, 0, shares * WORK_PER_THREAD, threads, [&](i64 begin, i64 end, i64) {
        place(index, edges, wrap, first_row[begin], first_row[end], cursor, order);
    });
    return -1;
}

}  // namespace gk
