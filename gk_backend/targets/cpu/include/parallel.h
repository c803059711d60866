// Threads, from the OpenMP runtime that PyTorch has loaded, and errors that must outlive them.
#pragma once
#include "vector.h"

extern "C" void GOMP_parallel(void (*body)(void*), void* data, unsigned threads, unsigned flags);
extern "C" int omp_get_thread_num();
extern "C" int omp_get_num_threads();

namespace gk {

GK_INLINE i64 least(i64 a, i64 b) { return a < b ? a : b; }
GK_INLINE i64 most(i64 a, i64 b) { return a < b ? b : a; }

// No exception can leave a thread, so the first failed check is left here for the launcher to raise.
struct Failure {
    i64 check, index, size;
};

[[gnu::cold, gnu::noinline]] static void fail(Failure* failure, i64 check, i64 index, i64 size) {
    i64 none = 0;
    if (__atomic_compare_exchange_n(&failure->check, &none, check, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
        failure->index = index;
        failure->size = size;
    }
}

// Leaves the whole call to ordinary ops.
constexpr i64 DECLINED = i64(1) << 32;
GK_INLINE void decline(Failure* failure) { fail(failure, DECLINED, 0, 0); }

GK_INLINE bool has_failed(Failure* failure) { return __atomic_load_n(&failure->check, __ATOMIC_RELAXED); }

template <class V, class M> GK_INLINE i64 first_where(M mask, V v) {
    for (int i = 0; i < lanes<V>; ++i)
        if (lane(mask, i)) return lane(v, i);
    return 0;
}

// Waking a thread pays from about this many simple operations on.
constexpr i64 WORK_PER_THREAD = 1 << 16;

GK_INLINE i64 threads_for(i64 work, i64 threads) { return most(1, least(threads, work / WORK_PER_THREAD)); }

struct Job {
    void (*run)(const void* body, i64 begin, i64 end, i64 thread);
    const void* body;
    i64 count, grain, next;
};

static void work_on(void* data) {
    Job& job = *(Job*)data;
    i64 thread = omp_get_thread_num(), threads = omp_get_num_threads();
    if (!job.grain) return job.run(job.body, job.count * thread / threads, job.count * (thread + 1) / threads, thread);
    for (i64 begin; (begin = __atomic_fetch_add(&job.next, job.grain, __ATOMIC_RELAXED)) < job.count;)
        job.run(job.body, begin, least(begin + job.grain, job.count), thread);
}

[[gnu::noinline]] static void share_out(Job job, i64 work, i64 threads) {
    threads = threads_for(work, least(threads, job.count));
    if (threads > 1) return GOMP_parallel(work_on, &job, threads, 0);
    if (job.count > 0) job.run(job.body, 0, job.count, 0);
}

// Calls body(begin, end, thread) over [0, count): in equal shares, or on demand in runs of `grain` if that is not 0.
template <class Body> GK_INLINE void parallel(i64 count, i64 grain, i64 work, i64 threads, const Body& body) {
    auto run = [](const void* body, i64 begin, i64 end, i64 thread) { (*(const Body*)body)(begin, end, thread); };
    share_out({run, &body, count, grain, 0}, work, threads);
}

// A segment this long would keep one thread busy while the others wait. The test depends on sizes alone.
GK_INLINE bool is_hub(i64 members, i64 edges) { return members > most(4096, edges / 64); }

GK_INLINE void raise_flag(bool* flag) { __atomic_store_n(flag, true, __ATOMIC_RELAXED); }

}  // namespace gk
