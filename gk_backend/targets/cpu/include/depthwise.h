// Depthwise convolutions whose windows overlap along a line. A run of pixels loads each input once for all its taps.
#pragma once

#include "windows.h"

namespace gk {

namespace detail {

// Some pixels of one line. Offsets into the weights count the rows of a panel.
template <class T> struct Run {
    const T* image;
    T* to;
    i64 pitch, pixels, channels;
    u64 inside;  // a bit for each input along the line, unless it is padding
    i64 lines, start, line_step, weight_start, weight_line_step, weight_step;
};

template <int R, int TAPS, int STRIDE, bool ragged, class T> GK_SHARED void slide(const Run<T>& given, Band<T> band) {
    constexpr int N = LANES<T>, INPUTS = (R - 1) * STRIDE + TAPS;
    const Run<T> run = given;
    for (i64 column = 0; column < band.columns; column += N) {
        const i64 count = ragged ? least(N, band.columns - column) : N, within = column % PANEL<T>;
        const T* panel = band.panels + (column - within) * band.depth + within;
        Vec<T, N> sums[R];
        GK_UNROLLED for (int i = 0; i < R; ++i) sums[i] = Vec<T, N>{};
        for (i64 y = 0; y < run.lines; ++y) {
            const T* row = panel + (run.weight_start + y * run.weight_line_step) * PANEL<T>;
            Vec<T, N> weights[TAPS];
            GK_UNROLLED for (int tap = 0; tap < TAPS; ++tap)
                weights[tap] = load<N>(row + tap * run.weight_step * PANEL<T>);
            i64 at = run.start + y * run.line_step + column;
            u64 inside = run.inside;
            asm volatile("" : "+r"(inside));  // or GCC keeps each bit on the stack
#pragma GCC unroll 32
            for (int j = 0; j < INPUTS; ++j, at += run.channels) {
                if (__builtin_expect(!(inside >> j & 1), false)) continue;
                const auto input = in_register(ragged ? load<N>(run.image + at, count) : load<N>(run.image + at));
                GK_UNROLLED for (int i = 0; i < R; ++i) {
                    const int tap = j - i * STRIDE;
                    if (tap >= 0 && tap < TAPS) sums[i] = fma(input, weights[tap], sums[i]);
                }
            }
        }
        T* to = run.to + column;
        GK_UNROLLED for (int i = 0; i < R; ++i, to += run.pitch) {
            if (i == run.pixels) break;
            if (count == N) store<N>(to, sums[i]);
            else store<N>(to, sums[i], count);
        }
    }
}

}  // namespace detail

// As `convolve_slab`, for TAPS adjacent taps along a line. If the windows are transposed, STRIDE is 1.
// Unless they are `ragged`, the channels fill whole vectors.
template <int TAPS, int STRIDE, bool ragged, class T, class S>
GK_SHARED bool slide_slab(
    T* to, i64 pitch, const Slabs<T>& slab, const Windows<T>& windows, Filters<S> filters, Packed<T>& packed
) {
    using namespace detail;
    constexpr int LONG = 8, SHORT = 4;
    const Windows<T> w = windows;
    const Band<T> band = {packed.panels, w.down.taps * TAPS, slab.columns};
    if (!pack_band(packed, slab, w, filters, 1)) return false;

    // Transposed windows are ordinary ones, with their taps in reverse.
    const i64 padding = w.transposed ? TAPS - 1 - w.across.padding : w.across.padding;
    const Hop next_line = hop(w.down, w.transposed);
    Run<T> run = {w.image + slab.left, to, pitch, 0, w.channels};
    run.line_step = next_line.inputs * w.across.inputs * w.channels;
    run.weight_line_step = next_line.taps * TAPS, run.weight_step = w.transposed ? -1 : 1;
    i64 x = slab.top % w.across.outputs;
    for (i64 line = slab.top / w.across.outputs, rows = slab.rows; rows > 0; ++line, x = 0) {
        const Reach down = reach(w.down, line % w.down.outputs, w.transposed);
        const i64 first_pixel = (line / w.down.outputs * w.down.inputs + down.input) * w.across.inputs;
        run.lines = down.count, run.weight_start = down.first * TAPS + (w.transposed ? TAPS - 1 : 0);
        for (; x < w.across.outputs && rows > 0; x += run.pixels, rows -= run.pixels, run.to += run.pixels * pitch) {
            run.pixels = least(LONG, least(rows, w.across.outputs - x));
            const i64 first = x * STRIDE - padding, needed = (run.pixels - 1) * STRIDE + TAPS;
            auto before = [&](i64 input) { return (u64(1) << most(0, least(needed, input - first))) - 1; };
            run.inside = before(w.across.inputs) & ~before(0), run.start = (first_pixel + first) * w.channels;
            if (run.pixels > SHORT) slide<LONG, TAPS, STRIDE, ragged>(run, band);
            else slide<SHORT, TAPS, STRIDE, ragged>(run, band);
        }
    }
    return true;
}

}  // namespace gk
