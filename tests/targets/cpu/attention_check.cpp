// Random attention and its gradients, against the definition in float64.
// Every buffer has exactly the size that a call gives it, so that a sanitizer sees any step outside.
#include "check_support.h"

#include "attention.h"

// The threads run one after another.
static int thread_number, thread_count;
extern "C" int omp_get_thread_num() { return thread_number; }
extern "C" int omp_get_num_threads() { return thread_count; }
extern "C" void GOMP_parallel(void (*body)(void*), void* data, unsigned threads, unsigned) {
    for (thread_count = threads, thread_number = threads - 1; thread_number >= 0; --thread_number) body(data);
}

// Its heads lie inside its rows, or outside.
struct Tensor : Array<f32> {
    Heads<f32> heads;
    Array<f64> exact;

    Tensor(i64 batch, i64 count, i64 rows, i64 width) : Array(batch * count * rows * width), exact(Array::count) {
        const bool inside = below(2);
        heads = {at, count * rows * width, inside ? width : rows * width, inside ? count * width : width, 1};
        for (i64 i = 0; i < Array::count; ++i) exact.at[i] = 0;
    }

    f64& exact_of(f32* place) { return exact.at[place - at]; }

    bool is_close() const {
        for (i64 i = 0; i < count; ++i)
            if (!(__builtin_fabs(at[i] - exact.at[i]) < 2e-5 * (4 + __builtin_fabs(exact.at[i])))) return false;
        return true;
    }
};

static bool agrees() {
    const i64 batch = 1 + below(2), groups = 1 + below(2), members = 1 + below(2), heads = groups * members;
    const i64 queries = 1 + below(75), keys = 1 + below(below(3) ? 50 : 220), width = 1 + below(below(3) ? 20 : 70);
    const f32 scale = 0.125f;
    Tensor q(batch, heads, queries, width), k(batch, groups, keys, width), v(batch, groups, keys, width);
    Tensor result(batch, heads, queries, width), sums(batch, heads, queries, 1), seeds(batch, heads, queries, width);
    Tensor dq(batch, heads, queries, width), dk(batch, groups, keys, width), dv(batch, groups, keys, width);
    const i64 mask_rows = below(2) ? queries : 1;
    Array<f32> mask(mask_rows * keys);
    for (i64 i = 0; i < mask.count; ++i) mask.at[i] = below(4) ? mask.at[i] : -__builtin_inff();
    const Heads<f32> masks = {below(2) ? mask.at : nullptr, 0, 0, mask_rows > 1 ? keys : 0, 1};
    const Attention<f32> a = {
        batch, heads, groups, queries, keys, width, below(2), q.heads, k.heads, v.heads, masks, result.heads,
        sums.heads, seeds.heads, dq.heads, dk.heads, dv.heads,
    };
    const i64 threads = 1 + below(3);
    Array<f32> room(threads * detail::room_for(a, false)), more_room(threads * detail::room_for(a, true));
    if (!attend(a, scale, room.at, threads) || !attend_backward(a, scale, more_room.at, threads)) return false;

    auto dot = [&](const f32* x, const f32* y) {
        f64 total = 0;
        for (i64 i = 0; i < width; ++i) total += x[i] * y[i];
        return total;
    };
    Array<f64> weights(keys);
    for (i64 task = 0; task < batch * heads * queries; ++task) {
        const i64 b = task / queries / heads, h = task / queries % heads, g = h / members, row = task % queries;
        const i64 seen = a.causal ? least(keys, row + 1) : keys;
        f32 *query = a.query.at(b, h, row), *seed = a.seeds.at(b, h, row);
        f64 total = 0, mean = 0;
        for (i64 j = 0; j < seen; ++j) {
            const f64 addend = masks.first ? masks.at(b, h, row)[j] : 0;
            total += weights.at[j] = __builtin_exp(dot(query, a.key.at(b, g, j)) * scale + addend);
        }
        if (total == 0) continue;
        sums.exact_of(a.logsumexp.at(b, h, row)) = __builtin_log(total);
        for (i64 j = 0; j < seen; ++j) mean += (weights.at[j] /= total) * dot(seed, a.value.at(b, g, j));
        for (i64 j = 0; j < seen; ++j) {
            const f64 slope = weights.at[j] * (dot(seed, a.value.at(b, g, j)) - mean) * scale;
            for (i64 i = 0; i < width; ++i) {
                result.exact_of(a.result.at(b, h, row) + i) += weights.at[j] * a.value.at(b, g, j)[i];
                dq.exact_of(a.query_gradient.at(b, h, row) + i) += slope * a.key.at(b, g, j)[i];
                dk.exact_of(a.key_gradient.at(b, g, j) + i) += slope * query[i];
                dv.exact_of(a.value_gradient.at(b, g, j) + i) += weights.at[j] * seed[i];
            }
        }
    }
    return result.is_close() && sums.is_close() && dq.is_close() && dk.is_close() && dv.is_close();
}

int main() {
    int count = 0;
    for (; count < 120; ++count)
        if (!agrees()) return printf("case %d differs\n", count);
    printf("%d cases agree\n", count);
}
