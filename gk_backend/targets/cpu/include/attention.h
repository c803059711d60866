// Attention, and its gradients, for one strip of queries at a time.
//
// Scores have a row for each key and a column for each query. So a softmax needs no sum across lanes, and only the
// queries are transposed. A result's bits do not depend on the number of threads.
#pragma once

#include "maths.h"
#include "packing.h"

namespace gk {

// The queries of a strip, and the keys whose scores stay in the first-level cache together.
constexpr i64 STRIP = 32, KEYS = 96;

template <class S> struct Heads {
    S* first;
    i64 batch_step, head_step, row_step, column_step;

    S* at(i64 batch, i64 head, i64 row) const { return first + batch * batch_step + head * head_step + row * row_step; }
    Matrix<S> rows(i64 batch, i64 head, i64 row) const { return {at(batch, head, row), row_step, column_step}; }
    Matrix<S> turned(i64 batch, i64 head, i64 row) const { return {at(batch, head, row), column_step, row_step}; }
};

// The heads of the queries form groups, each of which shares one head of the keys and values.
template <class S> struct Attention {
    i64 batch, heads, groups, queries, keys, width, causal;
    Heads<S> query, key, value, mask, result;
    Heads<f32> logsumexp;
    Heads<S> seeds, query_gradient, key_gradient, value_gradient;  // in backward
};

namespace detail {

constexpr int ACROSS = STRIP / LANES<f32>;
using Scores = Vec<f32, LANES<f32>>;

// As eager's, it gives zero in place of a subnormal number, which would slow the products.
GK_INLINE Scores weight_of(Scores x) {
    const Scores bounded = at_most(at_least(x, all<Scores>(-87.5f)), all<Scores>(89.0f));
    const Scores rounded = mad(bounded, all<Scores>(log2_e), all<Scores>(rounder));
    const Scores power = exp_near_zero(subtract_ln2s(bounded, rounded - rounder)) * power_of_two(rounded);
    return x < -87.3f ? Scores{} : power;
}

// One thread's work. Its matrices are dense, and those with a column for each query have STRIP of them.
template <class S> struct Attender {
    static constexpr int N = LANES<f32>;
    const Attention<S> a;
    const f32 scale;
    f32* room;
    const i64 pitch = ceil_div(a.width, N) * N;
    f32 *const keys = take(a.keys * pitch), *const values = take(a.keys * pitch), *const mask = take(KEYS * STRIP);
    f32 *const turned_queries = take(a.width * STRIP), *const turned_result = take(a.width * STRIP);
    i64 batch, head, top, count, seen;  // of the present strip; it has `count` queries, which see that many keys

    f32* take(i64 floats) { return (room += ceil_div(floats, 16) * 16) - ceil_div(floats, 16) * 16; }

    void copy(f32* to, Matrix<S> from, i64 rows) const { copy_panels(to, pitch, PANEL<f32>, from, rows, a.width); }

    // Columns that have no query are zero.
    void copy_turned(f32* to, Matrix<S> from, i64 rows) const {
        if (count < STRIP) __builtin_memset(to, 0, rows * STRIP * sizeof(f32));
        copy_panels(to, STRIP, PANEL<f32>, from, rows, count);
    }

    void start_group(i64 group) {
        batch = group / a.groups;
        copy(keys, a.key.rows(batch, group % a.groups, 0), a.keys);
        copy(values, a.value.rows(batch, group % a.groups, 0), a.keys);
    }

    void start_strip(i64 any_head, i64 strip) {
        head = any_head % a.heads, top = strip * STRIP, count = least(STRIP, a.queries - top);
        seen = a.causal ? least(a.keys, top + count) : a.keys;
        copy_turned(turned_queries, a.query.turned(batch, head, top), a.width);
    }

    i64 columns() const { return ceil_div(count, PANEL<f32>) * PANEL<f32>; }
    i64 keys_at_a_time() const { return ceil_div(seen, ceil_div(seen, KEYS) * GROUP) * GROUP; }

    // to = some rows of a matrix with a row for each key, times one with a column for each query.
    void by_rows(f32* to, const f32* left, i64 rows, const f32* right) const {
        if (columns() < STRIP) __builtin_memset(to, 0, rows * STRIP * sizeof(f32));
        product(to, STRIP, left, pitch, 1, right, STRIP, rows, a.width, columns(), false);
    }

    // The same with that matrix transposed, summed over the keys from `start` on.
    void over_keys(const f32* left, i64 start, i64 rows, const f32* right) const {
        left += start * pitch;
        product(turned_result, STRIP, left, 1, pitch, right, STRIP, a.width, rows, columns(), start > 0);
    }

    // Leaves in `scores` the products of some keys, and in `mask` what to add once they are scaled.
    // Gives the first row that needs that.
    i64 score(f32* scores, i64 start, i64 rows) const {
        by_rows(scores, keys + start * pitch, rows, turned_queries);
        const i64 first_hidden = a.causal ? least(rows, most(0, top + 1 - start)) : rows;
        if (a.mask.first) copy_turned(mask, a.mask.turned(batch, head, top).from(start, 0), rows);
        else __builtin_memset(mask + first_hidden * STRIP, 0, (rows - first_hidden) * STRIP * sizeof(f32));
        for (i64 row = first_hidden; row < rows; ++row) {
            GK_UNROLLED for (i64 j = 0; j < STRIP; j += N) {
                f32* at = mask + row * STRIP + j;
                const auto hides = iota<i32, N>() < i32(start + row - top - j);
                store<N>(at, hides ? load<N>(at) - infinity : load<N>(at));
            }
        }
        return a.mask.first ? 0 : first_hidden;
    }

    // Calls body(offset, vector of the strip, score).
    template <class Body> void for_scores(f32* scores, i64 start, i64 rows, Body body) const {
        const i64 first_masked = score(scores, start, rows);
        const Scores factor = splat<N>(scale);
        const f32* addends = mask;
        for (i64 row = 0; row < rows; ++row) {
            GK_UNROLLED for (int j = 0; j < ACROSS; ++j) {
                const i64 at = row * STRIP + j * N;
                const Scores scaled = load<N>(scores + at) * factor;
                body(at, j, row < first_masked ? scaled : scaled + load<N>(addends + at));
            }
        }
    }

    bool store_turned_result(const Heads<S>& to) const {
        load_transposed<N>(to.at(batch, head, top), to.row_step, turned_result, STRIP, a.width, count);
        return is_finite(turned_result, STRIP, a.width, count);
    }

    bool attend(f32* scores) const {
        Scores tops[ACROSS], totals[ACROSS] = {};
        GK_UNROLLED for (int j = 0; j < ACROSS; ++j) tops[j] = splat<N>(-infinity);
        const i64 step = keys_at_a_time();
        for (i64 start = 0; start < seen; start += step) {
            f32* own = scores + start * STRIP;
            for_scores(own, start, least(step, seen - start), [&](i64 at, int j, Scores score) {
                store<N>(own + at, score);
                tops[j] = at_least(tops[j], score);
            });
        }
        // A query that sees no key gets zeros.
        GK_UNROLLED for (int j = 0; j < ACROSS; ++j) tops[j] = tops[j] == -infinity ? Scores{} : tops[j];
        for (i64 start = 0; start < seen; start += step) {
            const i64 rows = least(step, seen - start);
            Scores sums[ACROSS] = {};
            for (f32 *at = scores + start * STRIP, *end = at + rows * STRIP; at < end; at += STRIP) {
                GK_UNROLLED for (int j = 0; j < ACROSS; ++j) {
                    const Scores weight = weight_of(load<N>(at + j * N) - tops[j]);
                    store<N>(at + j * N, weight);
                    sums[j] += weight;
                }
            }
            GK_UNROLLED for (int j = 0; j < ACROSS; ++j) totals[j] += sums[j];
            over_keys(values, start, rows, scores + start * STRIP);
        }
        for (i64 j = 0; j * N < count; ++j) {
            const Scores total = totals[j] == 0 ? splat<N>(1.0f) : totals[j], factor = 1 / total;
            f32* logarithms = a.logsumexp.at(batch, head, top + j * N);
            store_strided<N>(logarithms, a.logsumexp.row_step, tops[j] + gk::log(total), least(N, count - j * N));
            for (f32 *at = turned_result + j * N, *end = at + a.width * STRIP; at < end; at += STRIP)
                store<N>(at, load<N>(at) * factor);
        }
        return store_turned_result(a.result);
    }
};

template <class S> struct Differentiator : Attender<S> {
    using Attender<S>::N, Attender<S>::a, Attender<S>::pitch, Attender<S>::take, Attender<S>::batch, Attender<S>::head;
    using Attender<S>::top, Attender<S>::count, Attender<S>::seen;
    f32 *const key_sums = take(a.keys * pitch), *const value_sums = take(a.keys * pitch);
    f32 *const queries = take(STRIP * pitch), *const seeds = take(STRIP * pitch);
    f32* const turned_seeds = take(a.width * STRIP);
    f32 *const weights = take(KEYS * STRIP), *const slopes = take(KEYS * STRIP);

    // Adds to the sums of the keys and values, and gives the gradient of the strip's queries.
    bool differentiate() const {
        this->copy(queries, a.query.rows(batch, head, top), count);
        this->copy(seeds, a.seeds.rows(batch, head, top), count);
        this->copy_turned(turned_seeds, a.seeds.turned(batch, head, top), a.width);
        this->copy_turned(this->turned_result, a.result.turned(batch, head, top), a.width);
        Scores logarithms[ACROSS] = {}, means[ACROSS] = {};
        for (i64 j = 0; j * N < count; ++j) {
            const f32* first = a.logsumexp.at(batch, head, top + j * N);
            logarithms[j] = load_strided<N>(first, a.logsumexp.row_step, least(N, count - j * N));
        }
        for (i64 at = 0; at < a.width * STRIP; at += STRIP) {
            GK_UNROLLED for (int j = 0; j < ACROSS; ++j)
                means[j] = mad(load<N>(turned_seeds + at + j * N), load<N>(this->turned_result + at + j * N), means[j]);
        }
        f32 *const weights = this->weights, *const slopes = this->slopes;
        const Scores factor = splat<N>(this->scale);
        for (i64 start = 0, step = this->keys_at_a_time(); start < seen; start += step) {
            const i64 rows = least(step, seen - start), offset = start * pitch;
            this->by_rows(slopes, this->values + offset, rows, turned_seeds);
            this->for_scores(weights, start, rows, [&](i64 at, int j, Scores score) {
                const Scores weight = weight_of(score - logarithms[j]);
                store<N>(weights + at, weight);
                store<N>(slopes + at, weight * (load<N>(slopes + at) - means[j]) * factor);
            });
            product(value_sums + offset, pitch, weights, STRIP, 1, seeds, pitch, rows, count, pitch, true);
            product(key_sums + offset, pitch, slopes, STRIP, 1, queries, pitch, rows, count, pitch, true);
            this->over_keys(this->keys, start, rows, slopes);
        }
        return this->store_turned_result(a.query_gradient);
    }

    bool store_sums(const Heads<S>& to, i64 group, const f32* sums) const {
        for (i64 row = 0; row < a.keys; ++row) {
            S* line = to.at(batch, group % a.groups, row);
            i64 at = 0;
            for (; at + N <= a.width; at += N) store<N>(line + at, load<N>(sums + row * pitch + at));
            if (at < a.width) store<N>(line + at, load<N>(sums + row * pitch + at), a.width - at);
        }
        return is_finite(sums, pitch, a.keys, a.width);
    }
};

// The floats of scratch memory that a thread needs, with room for each matrix to start a cache line.
template <class S> i64 room_for(const Attention<S>& a, bool backward) {
    const i64 pitch = ceil_div(a.width, LANES<f32>) * LANES<f32>, keys = ceil_div(a.keys, 16) * 16;
    if (backward) return 4 * keys * pitch + (3 * KEYS + 5 * pitch) * STRIP;
    return 2 * keys * pitch + (keys + KEYS + 2 * pitch) * STRIP;
}

template <class S> i64 work_of(const Attention<S>& a) { return a.batch * a.heads * a.queries * a.keys * a.width / 2; }

}  // namespace detail

// These give false if a result is not finite. The columns of each result are contiguous.
template <class S> bool attend(const Attention<S>& a, f32 scale, f32* scratch, i64 threads) {
    using namespace detail;
    const i64 strips = ceil_div(a.queries, STRIP), shared = a.heads / a.groups * strips, groups = a.batch * a.groups;
    bool is_spoilt = false;
    // Under a causal mask, late strips take longer. So threads take some at a time.
    const i64 grain = ceil_div(shared, ceil_div(4 * threads, groups));
    parallel(groups * shared, grain, work_of(a), threads, [&](i64 begin, i64 end, i64 thread) {
        Attender<S> own = {a, scale, scratch + thread * room_for(a, false)};
        for (i64 task = begin; task < end; ++task) {
            if (task == begin || task % shared == 0) own.start_group(task / shared);
            own.start_strip(task / strips, strips - 1 - task % strips);
            if (!own.attend(own.room)) return raise_flag(&is_spoilt);
        }
    });
    return !is_spoilt;
}

template <class S> bool attend_backward(const Attention<S>& a, f32 scale, f32* scratch, i64 threads) {
    using namespace detail;
    const i64 strips = ceil_div(a.queries, STRIP), shared = a.heads / a.groups * strips;
    bool is_spoilt = false;
    parallel(a.batch * a.groups, 1, work_of(a), threads, [&](i64 begin, i64 end, i64 thread) {
        Differentiator<S> own = {{a, scale, scratch + thread * room_for(a, true)}};
        for (i64 group = begin; group < end; ++group) {
            own.start_group(group);
            __builtin_memset(own.key_sums, 0, (own.queries - own.key_sums) * sizeof(f32));
            for (i64 task = group * shared; task < (group + 1) * shared; ++task) {
                own.start_strip(task / strips, task % strips);
                if (!own.differentiate()) return raise_flag(&is_spoilt);
            }
            const bool keys_are_finite = own.store_sums(a.key_gradient, group, own.key_sums);
            if (!own.store_sums(a.value_gradient, group, own.value_sums) || !keys_are_finite) raise_flag(&is_spoilt);
        }
    });
    return !is_spoilt;
}

}  // namespace gk
