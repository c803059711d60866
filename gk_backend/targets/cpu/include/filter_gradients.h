// The gradient of a convolution's filters, one slab at a time: sums over the pixels of the image times those of the seeds.
//
// A column of the result is a channel of the seeds. Their lines are cut into strips, and each strip has a row for each
// tap of each channel that a filter reads.
#pragma once

#include "windows.h"

#define GK_SHARED static __attribute__((noinline, noclone))

namespace gk {

template <class T> struct Seeds {
    const T* first;
    i64 images, strips;
};

// The pixels of the seeds that are packed at a time.
constexpr i64 PACKED_PIXELS = 256;

namespace detail {

struct Span {
    i64 begin, end;

    i64 count() const { return most(0, end - begin); }
};

// Those of some outputs whose tap lies inside the image.
GK_INLINE Span inside(const Slide& s, i64 tap, Span outputs) {
    const i64 offset = tap * s.dilation - s.padding;
    return {most(outputs.begin, ceil_div(most(0, -offset), s.stride)), least(outputs.end, ceil_div(most(0, s.inputs - offset), s.stride))};
}

// Some whole images, some lines of one, or a piece of a line.
struct Box {
    Span images, down, across;
};

// The boxes of a strip, in the order of their pixels.
struct Boxes : Box {
    i64 height, width, line, end_line;

    template <class T>
    Boxes(const Windows<T>& w, const Seeds<T>& seeds, i64 strip) : Box{}, height(w.down.outputs), width(w.across.outputs) {
        line = seeds.images * height * strip / seeds.strips, end_line = seeds.images * height * (strip + 1) / seeds.strips;
    }

    __attribute__((noinline)) bool next() {
        const i64 x = across.end < width ? across.end : 0;
        line += x ? 0 : images.count() * down.count();
        if (line >= end_line) return false;
        const i64 lines = least(end_line - line, most(1, PACKED_PIXELS / width)), image = line / height, y = line % height;
        images = {image, image + (y ? 1 : most(1, lines / height))};
        down = {y, least(height, y + lines)}, across = {x, least(width, x + PACKED_PIXELS)};
        return true;
    }

    i64 first_pixel() const { return (images.begin * height + down.begin) * width + across.begin; }
};

// The terms that one tap has in a box. The left ones count elements of the image, and the right ones the box's pixels.
template <class T> GK_SHARED Terms terms_of(const Windows<T>& w, const Box& box, i64 tap) {
    const i64 tap_y = tap / w.across.taps, tap_x = tap % w.across.taps, line = w.across.inputs * w.channels;
    const Span down = inside(w.down, tap_y, box.down), across = inside(w.across, tap_x, box.across);
    const i64 y = down.begin * w.down.stride + tap_y * w.down.dilation - w.down.padding;
    const i64 x = across.begin * w.across.stride + tap_x * w.across.dilation - w.across.padding;
    const i64 left = (box.images.begin * w.down.inputs + y) * line + x * w.channels, width = box.across.count();
    Terms terms = {across.count(), left, (down.begin - box.down.begin) * width + across.begin - box.across.begin, w.across.stride * w.channels};
    terms.down = {box.images.count(), w.down.inputs * line, box.down.count() * width};
    terms.across = {down.count(), w.down.stride * line, width};
    for (int level = 0; level < 2; ++level) {  // runs that follow each other without a gap are one
        if (terms.across.left_step != terms.length * terms.left_step || terms.across.right_step != terms.length) break;
        terms.length *= terms.across.count, terms.across = terms.down, terms.down = {};
    }
    return terms;
}

// to[column] += the terms, each channel with its own, for W vectors of them. A single one may be short.
template <int W, class T> GK_SHARED void add_depthwise(T* to, const T* image, const T* seeds, const Terms& terms, i64 channels, i64 count) {
    constexpr int N = LANES<T>;
    Vec<T, N> sums[W] = {};
    for (i64 outer = 0; outer < terms.down.count; ++outer) {
        for (i64 inner = 0; inner < terms.across.count; ++inner) {
            const T* pixel = image + terms.left_start + outer * terms.down.left_step + inner * terms.across.left_step;
            const T* seed = seeds + (terms.right_start + outer * terms.down.right_step + inner * terms.across.right_step) * channels;
            for (i64 left = terms.length; left > 0; --left, pixel += terms.left_step, seed += channels) {
#pragma GCC unroll 4
                for (int j = 0; j < W; ++j)
                    sums[j] = W == 1 ? fma(load<N>(seed, count), load<N>(pixel, count), sums[j]) : fma(load<N>(seed + j * N), load<N>(pixel + j * N), sums[j]);
            }
        }
    }
#pragma GCC unroll 4
    for (int j = 0; j < W; ++j) store<N>(to + j * N, load<N>(to + j * N) + sums[j]);
}

}  // namespace detail

// The result has its rows innermost, as filters have. The slab is summed in `sums`, whose rows are whole vectors.
template <bool depthwise, class T>
GK_SHARED void filter_gradient_slab(T* result, const Slabs<T>& slab, const Windows<T>& w, Seeds<T> seeds, T* sums, i64 pitch, T* packed) {
    using namespace detail;
    constexpr int N = LANES<T>;
    const i64 taps = w.down.taps * w.across.taps, strip_rows = slab.all_rows / seeds.strips, bottom = slab.top + slab.rows;
    __builtin_memset(sums, 0, slab.rows * pitch * sizeof(T));
    for (i64 strip = slab.top / strip_rows; strip * strip_rows < bottom; ++strip) {
        const Span rows = {most(0, slab.top - strip * strip_rows), least(strip_rows, bottom - strip * strip_rows)};
        auto row_of = [&](i64 channel, i64 tap) { return sums + (strip * strip_rows + channel * taps + tap - slab.top) * pitch; };
        for (Boxes box(w, seeds, strip); box.next();) {
            const T* first = seeds.first + box.first_pixel() * slab.all_columns + slab.left;
            const i64 pixels = box.images.count() * box.down.count() * box.across.count();
            if (!depthwise) copy_rows(packed, PANEL<T>, pixels * PANEL<T>, Matrix<T>{first, slab.all_columns, 1}, pixels, slab.columns);
            for (i64 tap = 0; tap < taps; ++tap) {
                const Terms terms = terms_of(w, box, tap);
                const Span channels = {ceil_div(most(0, rows.begin - tap), taps), ceil_div(most(0, rows.end - tap), taps)};
                for (i64 channel = channels.begin; channel < channels.end; channel += GROUP) {
                    if constexpr (depthwise) {
                        for (i64 column = 0, left; (left = slab.columns - column) > 0; column += left < 4 * N ? N : 4 * N) {
                            const auto add = left < 4 * N ? add_depthwise<1, T> : add_depthwise<4, T>;
                            add(row_of(0, tap) + column, w.image + slab.left + column, first + column, terms, w.channels, least(N, left));
                        }
                    } else {
                        Group<T> group;
                        group.rows = least(GROUP, channels.end - channel);
                        for (i64 i = 0; i < GROUP; ++i) {
                            const i64 own = channel + least(i, group.rows - 1);
                            group.from[i] = w.image + own, group.to[i] = row_of(own, tap);
                        }
                        multiply_band<false>(group, terms, packed, pixels, slab.columns, true);
                    }
                }
            }
        }
    }
    load_transposed<N>(result + slab.left * slab.all_rows + slab.top, slab.all_rows, sums, pitch, slab.rows, slab.columns);
}

}  // namespace gk

#undef GK_SHARED
