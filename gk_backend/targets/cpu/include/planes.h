// Convolutions with few channels in a filter, plane by plane. A row of the result is a line, and a column a pixel.
//
// The part of a plane that a slab reads is copied with its padding. Both strides are 1.
#pragma once

#include "windows.h"

namespace gk {

template <class S> struct Planes {
    const S* first;
    i64 image_step, channel_step, line_step, pixel_step;
    i64 channels, results;  // of one image
    Slide down, across;
    bool transposed, meet_padding;  // as in `Windows`, but transposed windows are padded too
};

namespace detail {

// Where the first tap of the first output lies. Transposed windows are ordinary ones, with their taps in reverse.
GK_INLINE i64 origin(const Slide& s, bool transposed) {
    return transposed ? s.padding - (s.taps - 1) * s.dilation : -s.padding;
}

// The weights of one result, and where in the copy each finds its factor for the first pixel.
template <class T> struct Stencil {
    const T *copy, *weights;
    const i64* offsets;
    i64 taps, pitch;
};

// Eight vectors at a time, from one line or several. A line's last vector overlaps its neighbour.
template <class T> GK_SHARED void sum_windows(T* to, i64 pitch, i64 lines, i64 columns, const Stencil<T> s) {
    constexpr int N = LANES<T>, CHAINS = 8;
    const i64 last = most(0, columns - N);
    const T *line = s.copy, *end = s.copy + lines * s.pitch;
    for (i64 x = 0; line < end;) {
        const T* from[CHAINS];
        T* places[CHAINS];
        Vec<T, N> sums[CHAINS];
        GK_UNROLLED for (int i = 0; i < CHAINS; ++i) {
            from[i] = line < end ? line + least(x, last) : from[0];
            places[i] = line < end ? to + least(x, last) : places[0];
            sums[i] = Vec<T, N>{};
            if ((x += N) >= columns && line < end) x = 0, line += s.pitch, to += pitch;
        }
        for (i64 tap = 0; tap < s.taps; ++tap) {
            const i64 at = s.offsets[tap];
            GK_UNROLLED for (int i = 0; i < CHAINS; ++i)
                sums[i] = add_scaled(sums[i], s.weights[tap], load<N>(from[i] + at));
        }
        GK_UNROLLED for (int i = 0; i < CHAINS; ++i) finish(places[i], sums[i], columns, false);
    }
}

}  // namespace detail

// to = the slab of a convolution. `offsets` has room for one filter, and `room` for its weights and then the copy.
template <bool depthwise, class T, class S>
GK_SHARED bool convolve_planes(
    T* to, i64 pitch, const Slabs<T>& slab, const Planes<S>& p, Filters<S> f, i64* offsets, T* room
) {
    using namespace detail;
    const Slide down = p.down, across = p.across;
    const i64 channels = depthwise ? 1 : p.channels, taps = channels * down.taps * across.taps;
    const i64 halo = (down.taps - 1) * down.dilation, left = slab.left + origin(across, p.transposed);
    const i64 width = slab.columns + (across.taps - 1) * across.dilation, copy_pitch = width + LANES<T>;
    const i64 area = (least(slab.rows, down.outputs) + halo) * copy_pitch, line_bytes = copy_pitch * sizeof(T);
    const i64 first_x = most(0, left), end_x = least(across.inputs, left + width);
    T *weights = room, *copy = room + taps;
    __builtin_memset(copy, 0, channels * area * sizeof(T));
    const i64 first_plane = slab.top / down.outputs, last_offset = halo * copy_pitch + width - slab.columns;
    i64 y = slab.top % down.outputs, result = first_plane % p.results, image = first_plane / p.results;
    for (i64 rows = slab.rows, lines; rows > 0; rows -= lines, to += lines * pitch, y = 0) {
        lines = least(rows, down.outputs - y);
        const i64 top = y + origin(down, p.transposed), height = lines + halo;
        const i64 above = least(height, most(0, -top)), inside = most(0, least(height, down.inputs - top) - above);
        const i64 below = height - above - inside;
        for (i64 channel = 0, tap = 0; channel < channels; ++channel) {
            const S* filter = f.first + result * f.column_step + channel * f.channel_step;
            for (i64 i = 0; i < down.taps; ++i) {
                for (i64 j = 0; j < across.taps; ++j, ++tap) {
                    const i64 offset = i * down.dilation * copy_pitch + j * across.dilation;
                    weights[tap] = load<1>(filter + i * f.down_step + j * f.across_step);
                    offsets[tap] = channel * area + (p.transposed ? last_offset - offset : offset);
                }
            }
            T* own = copy + channel * area;
            if (above) __builtin_memset(own, 0, above * line_bytes);
            if (below) __builtin_memset(own + (above + inside) * copy_pitch, 0, below * line_bytes);
            if (inside == 0 || first_x >= end_x) continue;
            const S* plane = p.first + image * p.image_step + (depthwise ? result : channel) * p.channel_step;
            const Matrix<S> part = Matrix<S>{plane, p.line_step, p.pixel_step}.from(top + above, first_x);
            copy_panels(own + above * copy_pitch + first_x - left, copy_pitch, PANEL<T>, part, inside, end_x - first_x);
        }
        if (p.meet_padding && !is_finite(weights, taps, 1, taps)) return false;
        sum_windows(to, pitch, lines, slab.columns, Stencil<T>{copy, weights, offsets, taps, copy_pitch});
        if (++result == p.results) result = 0, ++image;
    }
    return true;
}

}  // namespace gk
