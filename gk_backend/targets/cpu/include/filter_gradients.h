// The gradient of a convolution's filters, one slab at a time: sums of the image's pixels times those of the seeds.
//
// A column of the result is a channel of the seeds. Their lines are cut into strips, and each strip has a row for each
// tap of each channel that a filter reads.
#pragma once

#include "windows.h"

namespace gk {

template <class T> struct Seeds {
    const T* first;
    i64 images, strips;
};

// The pixels of the seeds that are taken at a time.
constexpr i64 PACKED_PIXELS = 256;

namespace detail {

struct Span {
    i64 begin, end;

    i64 count() const { return most(0, end - begin); }
};

// Those of some outputs whose tap lies inside the image.
GK_INLINE Span inside(const Slide& s, i64 tap, Span outputs) {
    const i64 offset = tap * s.dilation - s.padding;
    const i64 begin = ceil_div(most(0, -offset), s.stride), end = ceil_div(most(0, s.inputs - offset), s.stride);
    return {most(outputs.begin, begin), least(outputs.end, end)};
}

// The pixels of some lines of the seeds, one box after another: whole images, lines of one, or a piece of a line.
struct Boxes {
    i64 height, width, line, end_line;
    Span images = {}, down = {}, across = {};

    __attribute__((noinline)) bool next() {
        const i64 x = across.end < width ? across.end : 0;
        line += x ? 0 : images.count() * down.count();
        if (line >= end_line) return false;
        const i64 lines = least(end_line - line, most(1, PACKED_PIXELS / width)), y = line % height;
        images = {line / height, line / height + (y ? 1 : most(1, lines / height))};
        down = {y, least(height, y + lines)}, across = {x, least(width, x + PACKED_PIXELS)};
        return true;
    }

    i64 first_pixel() const { return line * width + across.begin; }
    i64 pixels() const { return images.count() * down.count() * across.count(); }
};

// The terms that one tap has in a box: a run along each line of each image. The right ones are the box's pixels.
template <class T> GK_SHARED Terms terms_of(const Windows<T>& w, const Boxes& box, i64 tap) {
    const i64 tap_y = tap / w.across.taps, tap_x = tap % w.across.taps;
    const i64 line = w.across.inputs * w.channels, width = box.across.count();
    const Span down = inside(w.down, tap_y, box.down), across = inside(w.across, tap_x, box.across);
    const i64 y = down.begin * w.down.stride + tap_y * w.down.dilation - w.down.padding;
    const i64 x = across.begin * w.across.stride + tap_x * w.across.dilation - w.across.padding;
    Terms terms = {across.count()};
    terms.left_start = (box.images.begin * w.down.inputs + y) * line + x * w.channels;
    terms.right_start = (down.begin - box.down.begin) * width + across.begin - box.across.begin;
    terms.left_step = w.across.stride * w.channels;
    terms.down = {box.images.count(), w.down.inputs * line, box.down.count() * width};
    terms.across = {down.count(), w.down.stride * line, width};
    for (int level = 0; level < 2; ++level) {  // runs that follow each other without a gap are one
        if (terms.across.left_step != terms.length * terms.left_step || terms.across.right_step != terms.length) break;
        terms.length *= terms.across.count, terms.across = terms.down, terms.down = {};
    }
    return terms;
}

// Adds to W vectors of channels the terms of each. A single vector may be short.
template <int W, class T>
GK_SHARED void add_depthwise(T* to, const T* image, const T* seeds, const Terms& terms, i64 channels, i64 count) {
    constexpr int N = LANES<T>;
    Vec<T, N> sums[W] = {};
    for (i64 y = 0; y < terms.down.count; ++y) {
        for (i64 x = 0; x < terms.across.count; ++x) {
            const T *pixel = image + terms.left_at(y, x), *seed = seeds + terms.right_at(y, x) * channels;
            for (i64 left = terms.length; left > 0; --left, pixel += terms.left_step, seed += channels) {
                GK_UNROLLED for (int j = 0; j < W; ++j) {
                    if constexpr (W == 1) sums[j] = fma(load<N>(seed, count), load<N>(pixel, count), sums[j]);
                    else sums[j] = fma(load<N>(seed + j * N), load<N>(pixel + j * N), sums[j]);
                }
            }
        }
    }
    GK_UNROLLED for (int j = 0; j < W; ++j) store<N>(to + j * N, load<N>(to + j * N) + sums[j]);
}

template <class T>
GK_INLINE void add_depthwise_row(T* to, const T* image, const T* seeds, const Terms& terms, i64 channels, i64 columns) {
    constexpr int N = LANES<T>;
    i64 at = 0;
    for (; at + 4 * N <= columns; at += 4 * N) add_depthwise<4>(to + at, image + at, seeds + at, terms, channels, N);
    for (; at < columns; at += N)
        add_depthwise<1>(to + at, image + at, seeds + at, terms, channels, least(N, columns - at));
}

// Adds to some rows, which lie `pitch` apart, the terms of one channel of the image after another.
template <class T>
GK_INLINE void add_rows(T* to, i64 pitch, const T* image, i64 rows, const Terms& terms, Band<T> band) {
    for (i64 row = 0; row < rows; row += GROUP) {
        Group<T> group;
        group.rows = least(GROUP, rows - row);
        for (i64 i = 0; i < GROUP; ++i) {
            const i64 own = row + (i < group.rows ? i : 0);
            group.from[i] = image + own, group.to[i] = to + own * pitch;
        }
        multiply_group(group, terms, band, true);
    }
}

}  // namespace detail

// The slab is summed in `sums`, whose rows are whole vectors. The result has its rows innermost, as filters have.
template <bool depthwise, class T>
GK_SHARED bool filter_gradient_slab(
    T* result, const Slabs<T>& slab, const Windows<T>& w, Seeds<T> seeds, T* sums, i64 pitch, T* packed
) {
    using namespace detail;
    const i64 taps = w.down.taps * w.across.taps, lines = seeds.images * w.down.outputs;
    const i64 strip_rows = slab.all_rows / seeds.strips;
    __builtin_memset(sums, 0, slab.rows * pitch * sizeof(T));
    for (i64 strip = slab.top / strip_rows; strip * strip_rows < slab.top + slab.rows; ++strip) {
        const i64 top = slab.top - strip * strip_rows, bottom = least(strip_rows, top + slab.rows);  // within the strip
        const i64 first_line = lines * strip / seeds.strips, end_line = lines * (strip + 1) / seeds.strips;
        for (Boxes box = {w.down.outputs, w.across.outputs, first_line, end_line}; box.next();) {
            const Matrix<T> own = Matrix<T>{seeds.first, slab.all_columns, 1}.from(box.first_pixel(), slab.left);
            const Band<T> band = {packed, box.pixels(), slab.columns};
            if (!depthwise) copy_panels(packed, PANEL<T>, band.depth * PANEL<T>, own, band.depth, band.columns);
            if (top <= 0 && w.meet_padding && !is_finite(own.first, own.row_step, band.depth, band.columns))
                return false;
            for (i64 tap = 0; tap < taps; ++tap) {
                const Span channels = {ceil_div(most(0, top - tap), taps), ceil_div(most(0, bottom - tap), taps)};
                if (channels.count() == 0) continue;
                const Terms terms = terms_of(w, box, tap);
                T* to = sums + (channels.begin * taps + tap - top) * pitch;
                if constexpr (depthwise)
                    add_depthwise_row(to, w.image + slab.left, own.first, terms, w.channels, slab.columns);
                else
                    add_rows(to, taps * pitch, w.image + channels.begin, channels.count(), terms, band);
            }
        }
    }
    T* corner = result + slab.left * slab.all_rows + slab.top;
    load_transposed<LANES<T>>(corner, slab.all_rows, sums, pitch, slab.rows, slab.columns);
    return true;
}

}  // namespace gk
