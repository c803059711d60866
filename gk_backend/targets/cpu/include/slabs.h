// Large matrix products, one slab of the result at a time: some rows by some columns, which fit in a core's cache.
//
// A thread packs the weights of a band of columns, and streams them from its second-level cache past a group of rows,
// which stay in the first. An element's bits depend neither on its slab nor on the number of threads.
#pragma once

#include "packing.h"

namespace gk {

// The rows of a left operand that are copied at a time, where it cannot be read as it is.
constexpr i64 COPIED_ROWS = 48;

// The slabs of shares `begin` to `end`, among some equal ones. They go down one band after another.
template <class T> struct Slabs {
    i64 top = 0, left = 0, rows = 0, columns = 0;  // of the present one
    i64 all_rows, all_columns, tallest, panels, groups, bands, band = -1, bottom = 0;
    i64 start, stop;  // of the shares, in products of a group by a panel

    __attribute__((noinline)) Slabs(i64 height, i64 width, i64 tallest, i64 widest, i64 begin, i64 end, i64 shares)
        : all_rows(height), all_columns(width), tallest(tallest) {
        panels = ceil_div(width, PANEL<T>), groups = ceil_div(height, GROUP);
        start = panels * groups * begin / shares, stop = panels * groups * end / shares;
        // Threads that share a band all pack it, which fewer rows do not repay.
        constexpr i64 fewest_shared = 256;
        const i64 teams = ceil_div(shares, most(1, height / fewest_shared));
        bands = least(panels, ceil_div(ceil_div(width, widest), teams) * teams);
    }

    __attribute__((noinline)) bool next() {
        for (top += rows; top >= bottom;) {
            if (++band == bands) return false;
            const i64 first = panels * band / bands, count = panels * (band + 1) / bands - first;
            top = least(all_rows, ceil_div(most(0, start - first * groups), count) * GROUP);
            bottom = least(all_rows, ceil_div(most(0, stop - first * groups), count) * GROUP);
            left = first * PANEL<T>, columns = least(count * PANEL<T>, all_columns - left);
        }
        const i64 remaining = bottom - top, slabs = ceil_div(remaining, tallest);
        rows = least(remaining, ceil_div(remaining, slabs * GROUP) * GROUP);
        return true;
    }
};

// `rows` contiguous rows of `a`, which lie `step` apart, times a band.
template <class T>
GK_SHARED void multiply_rows(T* to, i64 pitch, const T* a, i64 step, i64 rows, Band<T> band, bool adds) {
    const i64 chain = ceil_div(band.depth, most(1, ceil_div(band.depth, LONGEST_CHAIN)));
    Terms terms;
    for (i64 row = 0; row < rows; row += GROUP) {
        Group<T> group;
        group.rows = least(GROUP, rows - row);
        GK_UNROLLED for (int i = 0; i < GROUP; ++i) {
            const i64 own = row + (i < group.rows ? i : 0);
            group.from[i] = a + own * step, group.to[i] = to + own * pitch;
        }
        i64 start = 0;
        do {
            terms.length = least(chain, band.depth - start), terms.left_start = terms.right_start = start;
            multiply_group(group, terms, band, adds || start > 0);
        } while ((start += chain) < band.depth);
    }
}

// to = the slab of a @ b, with the depth in slices. The weights are packed again unless one slice has them all.
// Rows of `a` that must be widened, or are not contiguous, go through `spare`.
template <class T, class S>
GK_SHARED void multiply_slab(
    T* to, i64 pitch, const Slabs<T>& slab, Matrix<S> a, Matrix<S> b, i64 depth, i64 slice, Packed<T>& packed, T* spare
) {
    i64 start = 0;
    do {
        const i64 length = least(slice, depth - start);
        const Band<T> band = {packed.panels, length, slab.columns};
        if (packed.left != slab.left || packed.start != start)
            copy_panels(packed.panels, PANEL<T>, length * PANEL<T>, b.from(start, slab.left), length, slab.columns);
        packed.left = slab.left, packed.start = start;
        if (detail::same<S, T> && a.column_step == 1) {
            multiply_rows(to, pitch, (const T*)a.from(slab.top, start).first, a.row_step, slab.rows, band, start > 0);
            continue;
        }
        const i64 step = ceil_div(length, PANEL<T>) * PANEL<T> + LANES<T>;  // no power of two
        for (i64 row = 0; row < slab.rows; row += COPIED_ROWS) {
            const i64 rows = least(COPIED_ROWS, slab.rows - row);
            copy_panels(spare, step, PANEL<T>, a.from(slab.top + row, start), rows, length);
            multiply_rows(to + row * pitch, pitch, spare, step, rows, band, start > 0);
        }
    } while ((start += slice) < depth);
}

}  // namespace gk
