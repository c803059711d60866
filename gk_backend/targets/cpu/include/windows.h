// Convolutions of channels-last images, one slab at a time. A row of the result is a pixel, and a column a channel.
//
// No window is copied. Pixels whose windows meet the image's edges alike form a group, which skips its padding.
// A function gives false, and leaves its work undone, if a factor of the padding is not finite.
#pragma once

#include "groups.h"
#include "slabs.h"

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
    bool meet_padding;  // then the factors are checked
};

namespace detail {

// The taps of one output that lie inside the image, and where the first of them does.
struct Reach {
    i64 first, count, input;

    bool has_taps_of(Reach other) const { return first == other.first && count == other.count; }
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

// From one tap of an output to its next: how far among the taps, and in the image.
struct Hop {
    i64 taps, inputs;
};

GK_INLINE Hop hop(const Slide& s, bool transposed) {
    if (!transposed) return {1, s.dilation};
    i64 taps = 1;
    while (taps * s.dilation % s.stride) ++taps;
    return {taps, -taps * s.dilation / s.stride};
}

// Pixels that have the same taps.
template <class T> struct Pixels : Group<T> {
    Reach down, across;
    Terms terms;
};

// Afterwards the group is empty.
template <bool depthwise, class T> GK_SHARED void convolve_pixels(Pixels<T>& pixels, const Band<T>& band) {
    for (i64 i = pixels.rows; i < GROUP; ++i) pixels.from[i] = pixels.from[0], pixels.to[i] = pixels.to[0];
    const Terms& t = pixels.terms;
    if (t.down.count * t.across.count * t.length <= LONGEST_CHAIN) {
        multiply_group<depthwise>(pixels, t, band, false);
    } else {
        const i64 chain = ceil_div(t.length, ceil_div(t.length, LONGEST_CHAIN));
        for (i64 y = 0; y < t.down.count; ++y) {
            for (i64 x = 0; x < t.across.count; ++x) {
                for (i64 at = 0; at < t.length; at += chain) {
                    const Terms part = {least(chain, t.length - at), t.left_at(y, x) + at, t.right_at(y, x) + at};
                    multiply_group<depthwise>(pixels, part, band, y + x + at > 0);
                }
            }
        }
    }
    pixels.rows = 0;
}

// The terms of pixels with these taps, each of which has `channels`. Taps that lie side by side make one run.
template <class T> GK_SHARED Terms terms_of(const Windows<T>& w, Reach y, Reach x, i64 channels, bool depthwise) {
    const Hop down = hop(w.down, w.transposed), across = hop(w.across, w.transposed);
    Terms terms = {channels, 0, (y.first * w.across.taps + x.first) * channels};
    terms.down = {y.count, down.inputs * w.across.inputs * w.channels, down.taps * w.across.taps * channels};
    terms.across = {x.count, across.inputs * w.channels, across.taps * channels};
    if (!depthwise && across.inputs == 1 && across.taps == 1) terms.length *= x.count, terms.across = {};
    return terms;
}

// Packs the filters of a slab, each of which has `channels`, unless the last slab had the same.
template <class T, class S>
GK_SHARED bool pack_band(Packed<T>& packed, const Slabs<T>& slab, const Windows<T>& w, Filters<S> f, i64 channels) {
    if (packed.left == slab.left) return true;
    packed.left = slab.left, f.first += slab.left * f.column_step;
    pack_filters(packed.panels, f, slab.columns, channels, w.down.taps, w.across.taps);
    const i64 depth = w.down.taps * w.across.taps * channels, rest = slab.columns % PANEL<T>;
    const i64 whole = (slab.columns - rest) * depth;
    if (!w.meet_padding) return true;
    return is_finite(packed.panels, whole, 1, whole) && is_finite(packed.panels + whole, PANEL<T>, depth, rest);
}

}  // namespace detail

// to = the slab of a convolution. A depthwise one has one filter for each channel of the image.
template <bool depthwise, class T, class S>
GK_SHARED bool convolve_slab(
    T* to, i64 pitch, const Slabs<T>& slab, const Windows<T>& windows, Filters<S> filters, Packed<T>& packed
) {
    using namespace detail;
    const Windows<T> w = windows;
    const i64 channels = depthwise ? 1 : w.channels;
    const Band<T> band = {packed.panels, w.down.taps * w.across.taps * channels, slab.columns};
    if (!pack_band(packed, slab, w, filters, channels)) return false;

    constexpr i64 most_open = 64;
    union Room {  // which nothing initialises
        Pixels<T> open[most_open];
        Room() {}
    } room;
    Pixels<T>*group = room.open, *end = room.open;
    i64 x = slab.top % w.across.outputs;
    for (i64 line = slab.top / w.across.outputs, rows = slab.rows; rows > 0; ++line, x = 0) {
        const Reach down = reach(w.down, line % w.down.outputs, w.transposed);
        const i64 first_pixel = (line / w.down.outputs * w.down.inputs + down.input) * w.across.inputs;
        for (; x < w.across.outputs && rows > 0; ++x, --rows, to += pitch) {
            const Reach across = reach(w.across, x, w.transposed);
            i64 untried = end - room.open;
            for (; untried > 0 && !(group->across.has_taps_of(across) && group->down.has_taps_of(down)); --untried)
                group = group + 1 == end ? room.open : group + 1;
            if (untried == 0) {
                if (end < room.open + most_open) group = end++;
                else if (group->rows) convolve_pixels<depthwise>(*group, band);
                group->rows = 0, group->down = down, group->across = across;
                group->terms = terms_of(w, down, across, channels, depthwise);
            }
            group->from[group->rows] = w.image + (first_pixel + across.input) * w.channels + depthwise * slab.left;
            group->to[group->rows] = to;
            if (++group->rows == GROUP) convolve_pixels<depthwise>(*group, band);
        }
    }
    for (group = room.open; group < end; ++group)
        if (group->rows) convolve_pixels<depthwise>(*group, band);
    return true;
}

}  // namespace gk
