// Copies of a product's operands, widened, in the order in which its microkernel reads them. They last for one call.
#pragma once

#include "panels.h"

namespace gk {

template <class S> struct Matrix {
    const S* first;
    i64 row_step, column_step;

    Matrix from(i64 row, i64 column) const {
        return {first + row * row_step + column * column_step, row_step, column_step};
    }
};

template <class S> struct Filters {
    const S* first;
    i64 column_step, channel_step, down_step, across_step;
};

// A thread's room for the weights of one band, with the column and the depth at which its contents start.
template <class T> struct Packed {
    T* panels;
    i64 left = -1, start = -1;
    Ahead::Stretch next = {};  // the weights of the next band, as far as they have not been fetched
};

namespace detail {

// Transposes `rows` contiguous rows, with zeros up to a whole vector. Each runs through `taps` for one channel after
// another, while the rows of the copy run through all `channels` for one tap after another.
template <class T, class S>
GK_SHARED void copy_turned(T* to, i64 pitch, const S* from, i64 step, i64 rows, i64 length, i64 taps, i64 channels) {
    constexpr int N = LANES<T>, line = 64 / sizeof(S);
    const i64 next_tap = channels * pitch, next_channel = pitch - (taps - 1) * next_tap;
    for (i64 row = 0; row < rows; row += N, from += N * step) {
        T* place = to + row;
        for (i64 at = 0, tap = 0; at < length; at += N) {
            const i64 count = least(N, length - at);
            Vec<T, N> square[N];
            if (row + N <= rows && count == N) {
                GK_UNROLLED for (int i = 0; i < N; ++i) square[i] = load<N>(from + i * step + at);
                // The next rows arrive soonest if they are asked for in the order of their addresses.
                if (step == length) {
                    GK_UNROLLED for (int i = 0; i < N * N; i += line)
                        __builtin_prefetch(from + N * (step + at) + i, 0, 2);
                } else if (at % line == 0) {
                    GK_UNROLLED for (int i = 0; i < N; ++i) __builtin_prefetch(from + (N + i) * step + at, 0, 2);
                }
            } else {
                Vec<T, N> edge[N] = {};  // a loop over `square` would keep that out of the registers
                for (i64 i = 0; i < least(N, rows - row); ++i) edge[i] = load<N>(from + i * step + at, count);
                GK_UNROLLED for (int i = 0; i < N; ++i) square[i] = edge[i];
            }
            transpose<N>(square);
            GK_UNROLLED for (int i = 0; i < N; ++i) {
                if (i == count) break;
                store<N>(place, square[i]);
                const bool wraps = ++tap == taps;
                place += wraps ? next_channel : next_tap;
                tap = wraps ? 0 : tap;
            }
        }
    }
}

}  // namespace detail

// Copies a matrix into rows of `pitch`, with zeros up to a whole vector. Each panel starts `panel_step` after the last.
template <class T, class S>
GK_SHARED void copy_panels(T* to, i64 pitch, i64 panel_step, Matrix<S> m, i64 rows, i64 columns) {
    constexpr int N = LANES<T>;
    if (m.column_step != 1 && m.row_step == 1) {
        for (i64 column = 0; column < columns; column += PANEL<T>, to += panel_step) {
            const i64 count = least(PANEL<T>, columns - column);
            detail::copy_turned(to, pitch, m.from(0, column).first, m.column_step, count, rows, 1, rows);
        }
        return;
    }
    for (; rows > 0; --rows, to += pitch, m.first += m.row_step) {
        T* place = to;
        i64 column = 0;
        for (; m.column_step == 1 && column + 2 * N <= columns; column += 2 * N, place += panel_step) {
            __builtin_prefetch(m.first + 4 * m.row_step + column, 0, 2);
            store<N>(place, load<N>(m.first + column));
            store<N>(place + N, load<N>(m.first + column + N));
        }
        for (; column < columns; column += N) {
            const S* from = m.from(0, column).first;
            const i64 count = least(N, columns - column);
            store<N>(place, m.column_step == 1 ? load<N>(from, count) : load_strided<N>(from, m.column_step, count));
            place += column % PANEL<T> ? panel_step - N : N;
        }
    }
}

// Whether some rows hold neither an infinity nor a NaN.
template <class T> GK_SHARED bool is_finite(const T* from, i64 step, i64 rows, i64 columns) {
    constexpr int N = LANES<T>;
    // Only for those is the exponent all ones, so that one more carries into the sign.
    using Bits = detail::Unsigned<Vec<T, N>>;
    const Bits exponent = (Bits)splat<N>(T(__builtin_inf())), one = exponent & -exponent;
    Bits seen = {};
    if (step == columns) columns *= rows, rows = 1;
    for (; rows > 0; --rows, from += step) {
        i64 at = 0;
#pragma GCC unroll 4
        for (; at + N <= columns; at += N) seen |= ((Bits)load<N>(from + at) & exponent) + one;
        if (at < columns) seen |= ((Bits)load<N>(from + at, columns - at) & exponent) + one;
    }
    return !any(not_equal(seen >> (detail::width<Bits> - 1), Bits{}));
}

// Each panel gets a row for every channel, for one tap after another.
template <class T, class S>
GK_SHARED void pack_filters(T* to, Filters<S> f, i64 columns, i64 channels, i64 down, i64 across) {
    const i64 taps = down * across, panel_step = taps * channels * PANEL<T>;
    const bool taps_are_dense = (across == 1 || f.across_step == 1) && (down == 1 || f.down_step == across);
    if (taps == 1 || !taps_are_dense) {
        for (i64 tap = 0; tap < taps; ++tap, to += channels * PANEL<T>) {
            const S* first = f.first + tap / across * f.down_step + tap % across * f.across_step;
            copy_panels(to, PANEL<T>, panel_step, Matrix<S>{first, f.channel_step, f.column_step}, channels, columns);
        }
        return;
    }
    const i64 together = f.channel_step == taps ? channels : 1, length = together * taps;
    for (i64 column = 0; column < columns; column += PANEL<T>, to += panel_step) {
        const i64 count = least(PANEL<T>, columns - column);
        for (i64 channel = 0; channel < channels; channel += together) {
            const S* from = f.first + column * f.column_step + channel * f.channel_step;
            detail::copy_turned(to + channel * PANEL<T>, PANEL<T>, from, f.column_step, count, length, taps, channels);
        }
    }
}

}  // namespace gk
