// Random products, convolutions and gradients of filters in slabs, against plain loops over whole numbers.
// Every buffer has exactly the size that a kernel gives it, so that a sanitizer sees any step outside.
#include "check_support.h"

#include "depthwise.h"
#include "filter_gradients.h"
#include "planes.h"

// Runs `body` on every slab, as some threads would. All but the last soon fall asleep.
template <class T> struct Cut {
    i64 height = GROUP * (1 + below(20)), width = PANEL<T> * (1 + below(3)), pitch = width + PANEL<T>;

    template <class Body> void each(i64 rows, i64 columns, i64 depth, Body body) const {
        Claims claims[5] = {};
        for (i64 shares = 1 + below(5), share = 0; share < shares; ++share) {
            Array<T> panels(depth * width);
            Packed<T> packed = {panels.at};
            Slabs<T> slab(rows, columns, height, width, claims, share, shares);
            for (i64 left = share + 1 < shares ? below(4) : -1; left != 0 && slab.next(); --left) body(slab, packed);
        }
    }
};

template <class T> static bool product_agrees() {
    const i64 m = below(70), n = below(75), k = below(4) ? below(70) : below(1700), slice = below(2) ? k : 32;
    auto laid_out = [](T* first, i64 rows, i64 columns, i64 gap) {
        return below(2) ? Matrix<T>{first, columns * gap, gap} : Matrix<T>{first, gap, rows * gap};
    };
    const i64 gap = below(5) ? 1 : 2;
    Array<T> left(m * k * gap), right(k * n * gap), result(m * n), spare(COPIED_ROWS * (slice + 64));
    const Matrix<T> a = laid_out(left.at, m, k, gap), b = laid_out(right.at, k, n, gap);
    Cut<T>().each(m, n, slice, [&](const Slabs<T>& slab, Packed<T>& packed) {
        multiply_slab(result.at + slab.top * n + slab.left, n, slab, a, b, k, slice, packed, spare.at);
    });
    for (i64 at = 0; at < m * n; ++at)
        for (i64 i = 0; i < k; ++i) result.at[at] -= *a.from(at / n, i).first * *b.from(i, at % n).first;
    for (i64 at = 0; at < m * n; ++at)
        if (result.at[at] != 0) return false;
    return true;
}

static Slide random_slide(i64 longest, i64 taps = 0, i64 stride = 0, i64 dilation = 1) {
    Slide s = {0, 0, 1 + below(below(8) ? 3 : 11), 1 + below(3), below(below(8) ? 2 : 12), 1 + below(2)};
    if (taps) s.taps = taps, s.stride = stride, s.dilation = dilation;
    const i64 span = (s.taps - 1) * s.dilation + 1;
    s.inputs = most(1, span - 2 * s.padding) + below(longest);
    s.outputs = (s.inputs + 2 * s.padding - span) / s.stride + 1;
    return s;
}

static Slide reversed(Slide s) { return {s.outputs, s.inputs, s.taps, s.stride, s.padding, s.dilation}; }

// A convolution and both its gradients. With TAPS, its windows slide.
template <class T, bool depthwise, int TAPS = 0, int STRIDE = 0> static bool convolution_agrees() {
    const bool is_long = below(12) == 0, is_deep = !is_long && below(12) == 0;
    const Slide down = random_slide(is_long || is_deep ? 2 : 9);
    const Slide across = random_slide(is_long ? 900 : is_deep ? 3 : TAPS ? 25 : 9, TAPS, STRIDE);
    const i64 images = 1 + below(3), inputs = 1 + below(is_deep ? 400 : is_long ? 4 : depthwise ? 75 : 14);
    const i64 outputs = depthwise ? inputs : 1 + below(is_long ? 4 : 40), own = depthwise ? 1 : inputs;
    const i64 taps = down.taps * across.taps, strips = 1 + below(3), strip_rows = own * taps;
    const i64 in_pixels = images * down.inputs * across.inputs, out_pixels = images * down.outputs * across.outputs;
    Array<T> image(in_pixels * inputs), seeds(out_pixels * outputs), weights(outputs * strip_rows);
    Array<T> result(seeds.count), image_gradient(image.count), filter_gradient(strips * weights.count);
    const Filters<T> f = below(2) ? Filters<T>{weights.at, strip_rows, taps, across.taps, 1}
                                  : Filters<T>{weights.at, strip_rows, 1, across.taps * own, own};
    const Filters<T> turned = depthwise ? f : Filters<T>{f.first, f.channel_step, f.column_step, f.down_step, f.across_step};
    const Windows<T> forward = {image.at, inputs, down, across, false, true};
    const Windows<T> backward = {seeds.at, outputs, reversed(down), reversed(across), true};

    const Cut<T> cut;
    cut.each(out_pixels, outputs, strip_rows, [&](const Slabs<T>& slab, Packed<T>& packed) {
        T* to = result.at + slab.top * outputs + slab.left;
        if constexpr (TAPS > 0) slide_slab<TAPS, STRIDE, true>(to, outputs, slab, forward, f, packed);
        else convolve_slab<depthwise>(to, outputs, slab, forward, f, packed);
    });
    cut.each(in_pixels, inputs, taps * (depthwise ? 1 : outputs), [&](const Slabs<T>& slab, Packed<T>& packed) {
        T* to = image_gradient.at + slab.top * inputs + slab.left;
        if constexpr (STRIDE == 1) slide_slab<TAPS, STRIDE, true>(to, inputs, slab, backward, turned, packed);
        else convolve_slab<depthwise>(to, inputs, slab, backward, turned, packed);
    });
    Array<T> sums(cut.height * cut.pitch);
    cut.each(strips * strip_rows, outputs, PACKED_PIXELS, [&](const Slabs<T>& slab, Packed<T>& packed) {
        const Seeds<T> all = {seeds.at, images, strips};
        filter_gradient_slab<depthwise>(filter_gradient.at, slab, forward, all, sums.at, cut.pitch, packed.panels);
    });

    for (i64 pixel = 0; pixel < out_pixels; ++pixel) {
        const i64 line = pixel / across.outputs, lines = images * down.outputs;
        i64 strip = 0;
        while (line >= lines * (strip + 1) / strips) ++strip;
        for (i64 tap = 0; tap < taps; ++tap) {
            const i64 tap_y = tap / across.taps, tap_x = tap % across.taps;
            const i64 y = line % down.outputs * down.stride + tap_y * down.dilation - down.padding;
            const i64 x = pixel % across.outputs * across.stride + tap_x * across.dilation - across.padding;
            if (y < 0 || y >= down.inputs || x < 0 || x >= across.inputs) continue;
            const i64 source = (line / down.outputs * down.inputs + y) * across.inputs + x;
            for (i64 o = 0; o < outputs; ++o) {
                for (i64 c = 0; c < own; ++c) {
                    const i64 in = source * inputs + (depthwise ? o : c), out = pixel * outputs + o;
                    const T w = f.first[o * f.column_step + c * f.channel_step + tap_y * f.down_step + tap_x * f.across_step];
                    result.at[out] -= image.at[in] * w;
                    image_gradient.at[in] -= seeds.at[out] * w;
                    filter_gradient.at[(o * strips + strip) * strip_rows + c * taps + tap] -= image.at[in] * seeds.at[out];
                }
            }
        }
    }
    const Array<T>* differences[] = {&result, &image_gradient, &filter_gradient};
    for (const Array<T>* each : differences)
        for (i64 at = 0; at < each->count; ++at)
            if (each->at[at] != 0) return false;
    return true;
}

// The channels of these images are innermost, or their pixels.
template <class T, bool depthwise> static bool planes_agree() {
    const bool transposed = below(2), pixels_are_inner = below(3);
    Slide down = random_slide(9, 1 + below(4), 1, 1 + below(2));
    Slide across = random_slide(70, 1 + below(5), 1, 1 + below(3));
    if (transposed) down = reversed(down), across = reversed(across);
    const i64 images = 1 + below(2), inputs = 1 + below(4), results = depthwise ? inputs : 1 + below(4);
    const i64 own = depthwise ? 1 : inputs, taps = down.taps * across.taps, area = down.inputs * across.inputs;
    const i64 rows = images * results * down.outputs, step = pixels_are_inner ? 1 : inputs;
    Array<T> image(images * inputs * area), weights(results * own * taps), result(rows * across.outputs);
    const Filters<T> f = {weights.at, own * taps, taps, across.taps, 1};
    const Planes<T> p = {
        image.at, inputs * area, pixels_are_inner ? area : 1, across.inputs * step, step, inputs, results, down, across,
        transposed, true,
    };
    const Cut<T> cut;
    const i64 height = cut.height + (down.taps - 1) * down.dilation;
    const i64 width = cut.width + (across.taps - 1) * across.dilation;
    Array<T> room(own * (taps + height * (width + LANES<T>)));
    Array<i64> offsets(own * taps);
    cut.each(rows, across.outputs, 0, [&](const Slabs<T>& slab, Packed<T>&) {
        T* to = result.at + slab.top * across.outputs + slab.left;
        convolve_planes<depthwise>(to, across.outputs, slab, p, f, offsets.at, room.at);
    });
    auto source = [&](Slide s, i64 at, i64 tap) { return at + (transposed ? -1 : 1) * (tap * s.dilation - s.padding); };
    for (i64 at = 0; at < result.count; ++at) {
        const i64 row = at / across.outputs, plane = row / down.outputs, o = plane % results;
        for (i64 term = 0; term < own * taps; ++term) {
            const i64 y = source(down, row % down.outputs, term % taps / across.taps);
            const i64 x = source(across, at % across.outputs, term % across.taps), c = depthwise ? o : term / taps;
            if (y < 0 || y >= down.inputs || x < 0 || x >= across.inputs) continue;
            const i64 in = plane / results * p.image_step + c * p.channel_step + y * p.line_step + x * step;
            result.at[at] -= image.at[in] * weights.at[o * own * taps + term];
        }
        if (result.at[at] != 0) return false;
    }
    return true;
}

int main() {
    bool (*const checks[])() = {
        product_agrees<f32>, convolution_agrees<f32, false>, convolution_agrees<f32, true>,
        product_agrees<f64>, convolution_agrees<f64, false>, convolution_agrees<f64, true>,
        convolution_agrees<f32, true, 5, 1>, convolution_agrees<f32, true, 7, 2>, convolution_agrees<f64, true, 2, 1>,
        planes_agree<f32, false>, planes_agree<f32, true>, planes_agree<f64, false>,
    };
    int count = 0;
    for (; count < 900; ++count)
        if (!checks[count % 12]()) return printf("case %d differs\n", count);
    printf("%d cases agree\n", count);
}
