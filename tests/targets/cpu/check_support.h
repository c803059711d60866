// Random buffers of an exact size. With LANE_BYTES, the headers that follow take vectors to be that wide.
#pragma once

#include "product.h"
#ifdef LANE_BYTES
namespace gk::detail {
constexpr int emulated_bytes = LANE_BYTES;
}
#define register_bytes emulated_bytes
#endif

extern "C" int printf(const char*, ...);
extern "C" void* calloc(unsigned long, unsigned long);
extern "C" void free(void*);
using namespace gk;

static u64 state = 1;
static i64 below(i64 limit) { return ((state = state * 6364136223846793005 + 1442695040888963407) >> 33) % limit; }

template <class T> struct Array {
    T* at;
    i64 count;

    explicit Array(i64 count) : at((T*)calloc(count, sizeof(T))), count(count) {
        for (i64 i = 0; i < count; ++i) at[i] = below(5) - 2;
    }
    ~Array() { free(at); }
};
