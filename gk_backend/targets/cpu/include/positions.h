// Lists each position of a vector as often as its entry says. A mask is a vector of bytes that say 0 or 1.
#pragma once
#include "memory.h"
#include "parallel.h"

namespace gk {

// The number of positions, or -1 for a count that is negative or so large that the sum could overflow.
template <class C> static i64 total_of(const C* counts, i64 begin, i64 end) {
    u64 total = 0, bits = 0;
    for (i64 i = begin; i < end; ++i) total += counts[i], bits |= counts[i];
    return bits >> 31 ? -1 : total;
}

static i64 total_of(const u8* mask, i64 begin, i64 end) {
    i64 total = 0, i = begin;
    for (u64 word; i + 8 <= end; i += 8) {
        constexpr u64 ones = 0x0101010101010101, low = 0x7f * ones;
        __builtin_memcpy(&word, mask + i, 8);
        total += ((((word & low) + low) | word) >> 7 & ones) * ones >> 56;
    }
    for (; i < end; ++i) total += mask[i] != 0;
    return total;
}

// Eight are written at a time, and the excess is written over. That spares branches which no processor could predict.
template <class C, class O> static void list(const C* counts, i64 begin, i64 end, O* next, O* stop) {
    for (i64 i = begin; i < end; ++i) {
        O *at = next, *last = next += least(most(counts[i], 0), stop - next);
        if (stop - last < 8) {
            while (at < last) *at++ = i;
        } else {
            do store<4>(at, splat<4>(O(i))), store<4>(at + 4, splat<4>(O(i)));
            while ((at += 8) < last);
        }
    }
}

// Every position is written, and one that is not selected is then written over.
template <class O> static void list(const u8* mask, i64 begin, i64 end, O* next, O* stop) {
    i64 i = begin;
    for (u64 word; i + 8 <= end && next + 8 <= stop; i += 8) {
        __builtin_memcpy(&word, mask + i, 8);
        if (!word) continue;
#pragma GCC unroll 8
        for (i64 k = 0; k < 8; ++k) *next = i + k, next += mask[i + k] != 0;
    }
    for (; i < end && next < stop; ++i) *next = i, next += mask[i] != 0;
}

template <class Work> static void each_share(i64 length, i64 shares, const Work& work) {
    parallel(shares, 0, shares * WORK_PER_THREAD, shares, [&](i64 share, i64 stop, i64) {
        for (; share < stop; ++share) work(share, length * share / shares, length * (share + 1) / shares);
    });
}

// Returns what `total_of` does. `starts` gets the place of each share's first position, and the end of the last.
template <class C> static i64 count_positions(const C* counts, i64 length, i64 shares, i64* starts) {
    each_share(length, shares, [&](i64 share, i64 begin, i64 end) {
        starts[share + 1] = total_of(counts, begin, end);
    });
    starts[0] = 0;
    for (i64 share = 0; share < shares; ++share) {
        if (starts[share + 1] < 0) return -1;
        starts[share + 1] += starts[share];
    }
    return starts[shares];
}

template <class C, class O>
static void list_positions(const C* counts, i64 length, i64 shares, const i64* starts, O* out) {
    each_share(length, shares, [&](i64 share, i64 begin, i64 end) {
        list(counts, begin, end, out + starts[share], out + starts[share + 1]);
    });
}

}  // namespace gk
