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

// Returns the position of an index that is out of range, or -1.
template <class I, class O> static i64 count(const I* index, i64 begin, i64 end, i64 rows, i64 wrap, O* counts) {
    for (i64 row = 0; row < rows; ++row) counts[row] = 0;
    for (i64 e = begin; e < end; ++e) {
        u64 row = row_of(index[e], wrap);
        if (row >= u64(rows)) return e;
        ++counts[row];
    }
    return -1;
}

// Other threads write to the same cache lines, so each line is asked for early.
template <class I, class O> static void place(const I* index, i64 begin, i64 end, i64 wrap, O* cursors, O* order) {
    for (i64 e = begin; e < end; ++e) {
        __builtin_prefetch(order + cursors[row_of(index[least(e + 24, end - 1)], wrap)], 1);
        order[cursors[row_of(index[e], wrap)]++] = e;
    }
}

// Returns what `count` does. `wrap` is added to negative indices. `spare` has `rows` places for each share but one.
template <class I, class O>
static i64 plan(const I* index, i64 edges, i64 rows, i64 wrap, O* offsets, O* order, i64 shares, O* spare) {
    if (!edges || (index[0] >= 0 && index[edges - 1] < rows && is_sorted(index, edges)))
        return plan_sorted(index, edges, rows, offsets, order), -1;
    // The last share's cursor of each row ends up as the next row's offset.
    auto cursors = [&](i64 share) { return share + 1 < shares ? spare + share * rows : offsets + 1; };
    auto each_share = [&](auto work) {
        parallel(shares, 0, shares * WORK_PER_THREAD, shares, [&](i64 share, i64 stop, i64) {
            for (; share < stop; ++share) work(share, edges * share / shares, edges * (share + 1) / shares);
        });
    };
    i64 bad = -1;
    each_share([&](i64 share, i64 begin, i64 end) {
        i64 position = count(index, begin, end, rows, wrap, cursors(share));
        if (position >= 0) __atomic_store_n(&bad, position, __ATOMIC_RELAXED);
    });
    if (bad >= 0) return bad;
    O start = offsets[0] = 0;
    for (i64 row = 0; row < rows; ++row) {
        for (i64 share = 0; share < shares; ++share) {
            O members = cursors(share)[row];
            cursors(share)[row] = start;
            start += members;
        }
    }
    each_share([&](i64 share, i64 begin, i64 end) { place(index, begin, end, wrap, cursors(share), order); });
    return -1;
}

}  // namespace gk
