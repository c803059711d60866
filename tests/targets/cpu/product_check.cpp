// Checks product.h bit for bit against a scalar chain of fused multiply-adds, and prints how many cases agreed.
// It is a program so that it can run under an emulator. With LANE_BYTES, the blocks take vectors of that size.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "product.h"

using namespace gk;

// Random values between two pages that fault when touched.
template <class T> struct Fenced {
    static constexpr i64 bytes = 1 << 19, count = bytes / sizeof(T);
    T* first;

    Fenced() {
        long page = sysconf(_SC_PAGESIZE);
        first = (T*)((char*)mmap(nullptr, bytes + 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) + page);
        if (mprotect(first, bytes, PROT_READ | PROT_WRITE)) abort();
        for (i64 i = 0; i < count; ++i) first[i] = T(drand48() - 0.5);
    }

    T* place(i64 size, bool at_end) { return at_end ? first + count - size : first; }
};

static i64 span(i64 rows, i64 row_step, i64 columns, i64 column_step) {
    return rows && columns ? (rows - 1) * row_step + (columns - 1) * column_step + 1 : 0;
}

template <class T> bool agrees(i64 m, i64 k, i64 n, i64 b_step, bool adds, bool at_end) {
    static Fenced<T> as, bs, cs;
    static T expected[Fenced<T>::count];
    const i64 a_row_step = adds ? 1 : k + 1, a_depth_step = adds ? m + 2 : 1, c_step = n + 1;
    const i64 size = span(m, c_step, n, 1);
    const T* a = as.place(span(m, a_row_step, k, a_depth_step), at_end);
    const T* b = bs.place(span(k, b_step, n, 1), at_end);
    T* c = cs.place(size, at_end);
    memcpy(expected, c, size * sizeof(T));
    for (i64 i = 0; i < m; ++i) {
        for (i64 j = 0; j < n; ++j) {
            T sum = 0;
            for (i64 d = 0; d < k; ++d) sum = gk::fma(a[i * a_row_step + d * a_depth_step], b[d * b_step + j], sum);
            expected[i * c_step + j] = adds ? expected[i * c_step + j] + sum : sum;
        }
    }
#ifdef LANE_BYTES
    detail::multiply<LANE_BYTES / sizeof(T), T>({c, c_step, a, a_row_step, a_depth_step, b, b_step, k, adds}, m, n);
#else
    product(c, c_step, a, a_row_step, a_depth_step, b, b_step, m, k, n, adds);
#endif
    return memcmp(expected, c, size * sizeof(T)) == 0;
}

static int cases;

static void check(int m, int k, int n, int b_step) {
    for (int form = 0; form < 4; ++form, ++cases) {
        bool adds = form & 1, at_end = form & 2;
        if (agrees<f32>(m, k, n, b_step, adds, at_end) && agrees<f64>(m, k, n, b_step, adds, at_end)) continue;
        printf("wrong at m=%d k=%d n=%d adds=%d\n", m, k, n, adds);
        exit(1);
    }
}

int main() {
    const int heights[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 11, 13, 14, 16, 20, 33}, depths[] = {0, 1, 5};
    for (int m : heights)
        for (int k : depths)
            for (int n = 0; n < 84; ++n) check(m, k, n, n + 3);
    // At this step panels of b are copied, up to a depth of 512.
    for (int k = 512; k <= 513; ++k) check(33, k, 61, 64);
    printf("%d cases agree\n", cases);
}
