// Large matrix products, one slab of the result at a time: some rows by some columns, which fit in a core's cache.
//
// A thread packs the weights of a band of columns, and streams them from its second-level cache past a group of rows,
// which stay in the first. An element's bits depend neither on its slab nor on the number of threads.
#pragma once

#include "packing.h"

namespace gk {

// The rows of a left operand that are copied at a time, where it cannot be read as it is.
constexpr i64 COPIED_ROWS = 48;

// How many slabs of one share have been taken. Each has a cache line to itself.
struct alignas(64) Claims {
    i64 taken;
};

// The slabs that one thread takes: those of its own share, then those that are left of the others.
// The shares are equal. Each has some rows of every band, or else they go down one band after another.
template <class T> struct Slabs {
    i64 top = 0, left = 0, rows = 0, columns = 0;  // of the present one
    i64 all_rows, all_columns, tallest, panels, groups, bands;
    Claims* claims;
    i64 shares, share, unvisited;
    bool by_rows;  // then a thread mostly reads what it wrote in the last kernel
    i64 band, bottom, number;  // within the present share

    __attribute__((noinline)) Slabs(i64 height, i64 width, i64 tallest, i64 widest, Claims* claims, i64 own, i64 shares)
        : all_rows(height), all_columns(width), tallest(tallest), claims(claims), shares(shares), unvisited(shares) {
        panels = ceil_div(width, PANEL<T>), groups = ceil_div(height, GROUP);
        // Threads that share a band all pack it, which fewer rows do not repay.
        constexpr i64 fewest_shared = 256;
        const i64 teams = ceil_div(shares, most(1, height / fewest_shared));
        bands = least(panels, ceil_div(ceil_div(width, widest), teams) * teams);
        by_rows = teams == 1;
        visit(own);
    }

    __attribute__((noinline)) bool next() {
        for (; unvisited > 0; visit((share + 1) % shares)) {
            const i64 claimed = __atomic_fetch_add(&claims[share].taken, 1, __ATOMIC_RELAXED);
            while (advance())
                if (number++ == claimed) return true;
            --unvisited;
        }
        return false;
    }

    void visit(i64 other) { share = other, band = -1, top = bottom = rows = number = 0; }

    // Where a share starts in a band of `count` panels.
    i64 first_row(i64 of, i64 first, i64 count) const {
        if (by_rows) return least(all_rows, groups * of / shares * GROUP);
        return least(all_rows, ceil_div(most(0, panels * groups * of / shares - first * groups), count) * GROUP);
    }

    bool advance() {
        for (top += rows; top >= bottom;) {
            if (++band == bands) return false;
            const i64 first = panels * band / bands, count = panels * (band + 1) / bands - first;
            top = first_row(share, first, count), bottom = first_row(share + 1, first, count);
            left = first * PANEL<T>, columns = least(count * PANEL<T>, all_columns - left);
        }
        const i64 remaining = bottom - top, slabs = ceil_div(remaining, tallest);
        rows = least(remaining, ceil_div(remaining, slabs * GROUP) * GROUP);
        return true;
    }
};

// to = the slab of a @ b, with the depth in slices. The weights are packed again unless one slice has them all.
// Rows of `a` that must be widened, or are not contiguous, go through `spare`.
template <class T, class S>
GK_SHARED void multiply_slab(
    T* to, i64 pitch, const Slabs<T>& slab, Matrix<S> a, Matrix<S> b, i64 depth, i64 slice, Packed<T>& packed, T* spare
) {
    if (packed.left != slab.left && slice >= depth && b.row_step == 1 && b.column_step == depth) {
        const i64 right = slab.left + slab.columns;
        packed.next = {b.from(0, right).first, b.from(0, least(slab.all_columns, right + slab.columns)).first};
    }
    Ahead ahead = {&packed.next, &packed.next + 1};
    i64 start = 0;
    do {
        const i64 length = least(slice, depth - start);
        const Band<T> band = {packed.panels, length, slab.columns};
        if (packed.left != slab.left || packed.start != start)
            copy_panels(packed.panels, PANEL<T>, length * PANEL<T>, b.from(start, slab.left), length, slab.columns);
        packed.left = slab.left, packed.start = start;
        if (detail::same<S, T> && a.column_step == 1) {
            const T* first = (const T*)a.from(slab.top, start).first;
            multiply_rows(to, pitch, first, a.row_step, slab.rows, band, start > 0, ahead);
            continue;
        }
        const i64 step = ceil_div(length, PANEL<T>) * PANEL<T> + LANES<T>;  // no power of two
        for (i64 row = 0; row < slab.rows; row += COPIED_ROWS) {
            const i64 rows = least(COPIED_ROWS, slab.rows - row);
            copy_panels(spare, step, PANEL<T>, a.from(slab.top + row, start), rows, length);
            multiply_rows(to + row * pitch, pitch, spare, step, rows, band, start > 0, ahead);
        }
    } while ((start += slice) < depth);
}

}  // namespace gk
