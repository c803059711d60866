// Convolutions of channels-last images, one slab at a time. A row of the result is a pixel, and a column a channel.
//
// No window is copied. Pixels whose windows meet the image's edges alike form a group, which skips its padding.
#pragma once

#include "slabs.h"

#define GK_SHARED static __attribute__((noinline, noclone))

namespace gk {

// How a window moves along one axis: tap t of position p lies at `p * stride + t * dilation - padding`.
struct Slide {
    i64 inputs, outputs, taps, stride, padding, dilation;
};

template <class T> struct Windows {
    const T* image;
    i64 channels;
    Slide down, across;
    bool transposed;  // the windows lie in the result, and each belongs to a pixel of the image
};

template <class S> struct Filters {
    const S* first;
    i64 column_step, channel_step, down_step, across_step;
};

namespace detail {

// The taps of one output that lie inside the image, and where the first of them does.
struct Reach {
    i64 first, count, input;
};

GK_INLINE Reach reach(const Slide& s, i64 output, bool transposed) {
    if (!transposed) {
        const i64 start = output * s.stride - s.padding, first = start < 0 ? ceil_div(-start, s.dilation) : 0;
        const i64 end = start + (s.taps - 1) * s.dilation < s.inputs ? s.taps : ceil_div(s.inputs - start, s.dilation);
        return {first, most(0, end - first), start + first * s.dilation};
    }
    Reach found = {};
    for (i64 tap = 0, at = output + s.padding; tap < s.taps && at >= 0; ++tap, at -= s.dilation) {
        const i64 input = s.stride == 1 ? at : at / s.stride;
        if (input * s.stride == at && input < s.inputs && found.count++ == 0) found.first = tap, found.input = input;
    }
    return found;
}

// From one tap that counts to the next: how far among the taps, and in the image.
struct Hop {
    i64 taps, inputs;
};

GK_INLINE Hop hop(const Slide& s, bool transposed) {
    if (!transposed) return {1, s.dilation};
    i64 taps = 1;
    while (taps * s.dilation % s.stride) ++taps;
    return {taps, -taps * s.dilation / s.stride};
}

template <class T, class S>
GK_SHARED void pack_filters(T* to, Filters<S> f, i64 left, i64 columns, i64 channels, i64 down, i64 across) {
    const i64 taps = down * across, depth = taps * channels;
    const bool taps_are_dense = (across == 1 || f.across_step == 1) && (down == 1 || f.down_step == across);
    f.first += left * f.column_step;
    if (taps > 1 && taps_are_dense) {
        const i64 at_once = f.channel_step == taps ? channels : 1;
        for (i64 column = 0; column < columns; column += PANEL<T>, to += depth * PANEL<T>) {
            for (i64 channel = 0; channel < channels; channel += at_once) {
                const S* from = f.first + column * f.column_step + channel * f.channel_step;
                const i64 count = least(PANEL<T>, columns - column);
                copy_turned(to + channel * PANEL<T>, PANEL<T>, from, f.column_step, count, at_once * taps, taps, channels);
            }
        }
        return;
    }
    for (i64 tap = 0; tap < taps; ++tap) {
        const Matrix<S> from = {f.first + tap / across * f.down_step + tap % across * f.across_step, f.channel_step, f.column_step};
        copy_rows(to + tap * channels * PANEL<T>, PANEL<T>, depth * PANEL<T>, from, channels, columns);
    }
}

// Pixels that have the same taps.
template <class T> struct Pixels : Group<T> {
    Reach down, across;

    bool has_taps(Reach y, Reach x) const {
        return across.first == x.first && across.count == x.count && down.first == y.first && down.count == y.count;
    }
};

// `steps` has those from tap to tap. `channels` are the terms of one tap.
template <bool depthwise, class T>
GK_SHARED void convolve_pixels(Pixels<T>& pixels, Terms terms, const T* panels, i64 taps_across, i64 depth, i64 columns) {
    for (i64 i = pixels.rows; i < GROUP; ++i) pixels.from[i] = pixels.from[0], pixels.to[i] = pixels.to[0];
    terms.right_start = (pixels.down.first * taps_across + pixels.across.first) * terms.length;
    terms.down.count = pixels.down.count, terms.across.count = pixels.across.count;
    if (!depthwise && terms.across.left_step == terms.length && terms.across.right_step == terms.length)
        terms.length *= terms.across.count, terms.across.count = 1;
    if (terms.down.count * terms.across.count * terms.length <= LONGEST_CHAIN) {
        multiply_band<depthwise>(pixels, terms, panels, depth, columns, false);
    } else {
        const i64 chains = ceil_div(terms.length, LONGEST_CHAIN);
        for (i64 y = 0; y < terms.down.count; ++y) {
            for (i64 x = 0; x < terms.across.count; ++x) {
                for (i64 chain = 0; chain < chains; ++chain) {
                    const i64 begin = terms.length * chain / chains, end = terms.length * (chain + 1) / chains;
                    const i64 left = y * terms.down.left_step + x * terms.across.left_step + begin;
                    const i64 right = terms.right_start + y * terms.down.right_step + x * terms.across.right_step + begin;
                    multiply_band<depthwise>(pixels, {end - begin, left, right}, panels, depth, columns, y + x + chain > 0);
                }
            }
        }
    }
    pixels.rows = 0;
}

}  // namespace detail

// to = the slab of a convolution. A depthwise one has one filter for each channel of the image.
template <bool depthwise, class T, class S>
GK_SHARED void convolve_slab(T* to, i64 pitch, const Slabs<T>& slab, const Windows<T>& w, Filters<S> filters, Packed<T>& packed) {
    using namespace detail;
    const i64 channels = depthwise ? 1 : w.channels, depth = w.down.taps * w.across.taps * channels;
    if (packed.left != slab.left)
        pack_filters(packed.panels, filters, slab.left, slab.columns, channels, w.down.taps, w.across.taps);
    packed.left = slab.left;

    const Hop down = hop(w.down, w.transposed), across = hop(w.across, w.transposed);
    Terms terms = {channels};
    terms.down = {0, down.inputs * w.across.inputs * w.channels, down.taps * w.across.taps * channels};
    terms.across = {0, across.inputs * w.channels, across.taps * channels};
    auto finish = [&](Pixels<T>& pixels) {
        convolve_pixels<depthwise>(pixels, terms, packed.panels, w.across.taps, depth, slab.columns);
    };

    constexpr i64 most_open = 64;
    Pixels<T> open[most_open];
    i64 count = 0, last = 0, x = slab.top % w.across.outputs;
    for (i64 line = slab.top / w.across.outputs, row = 0; row < slab.rows; ++line, x = 0) {
        const Reach y = reach(w.down, line % w.down.outputs, w.transposed);
        const i64 first_pixel = (line / w.down.outputs * w.down.inputs + y.input) * w.across.inputs;
        for (; x < w.across.outputs && row < slab.rows; ++x, ++row) {
            const Reach taps = reach(w.across, x, w.transposed);
            i64 tried = 0;
            for (; tried < count && !open[last].has_taps(y, taps); ++tried) last = last + 1 == count ? 0 : last + 1;
            if (tried == count) {
                if (count < most_open) last = count++;
                else if (open[last].rows) finish(open[last]);
                open[last].rows = 0, open[last].down = y, open[last].across = taps;
            }
            Pixels<T>& pixels = open[last];
            pixels.from[pixels.rows] = w.image + (first_pixel + taps.input) * w.channels + (depthwise ? slab.left : 0);
            pixels.to[pixels.rows] = to + row * pitch;
            if (++pixels.rows == GROUP) finish(pixels);
        }
    }
    for (i64 i = 0; i < count; ++i)
        if (open[i].rows) finish(open[i]);
}

}  // namespace gk

#undef GK_SHARED
