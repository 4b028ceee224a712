// 16-byte accesses to elements of type T, for blocks of THREADS threads.

#define LANES (16 / sizeof(T))

#if IS_VULKAN
// Slang has no unions, and takes a pointer to be aligned to one component unless it is told more.
struct Vector {
    vector<T, LANES> at;
    property u32x4 bits {
        get { return bit_cast<u32x4>(at); }
        set { at = bit_cast<vector<T, LANES>>(newValue); }
    }
};
#define LOAD_BITS(from) loadAligned<16>(from)
#define STORE_BITS(to, bits) storeAligned<16>(to, bits)
#else
typedef union {
    u32x4 bits;
    T at[LANES];
} Vector;
#define LOAD_BITS(from) *(from)
#define STORE_BITS(to, bits) *(to) = (bits)
#endif

DEVICE Vector load(const GLOBAL T *array, u64 vector) {
    Vector loaded;
    loaded.bits = LOAD_BITS((const GLOBAL u32x4 *)array + vector);
    return loaded;
}

// For an array that the kernel never writes. It passes by the L1, which is a little faster.
DEVICE Vector load_once(const GLOBAL T *array, u64 vector) {
#if IS_CUDA && __CUDA_ARCH__ >= 700
    Vector loaded;
    asm volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(loaded.bits.x), "=r"(loaded.bits.y), "=r"(loaded.bits.z), "=r"(loaded.bits.w)
                 : "l"((const u32x4 *)array + vector));
    return loaded;
#else
    return load(array, vector);
#endif
}

DEVICE void store(GLOBAL T *array, u64 vector, Vector value) { STORE_BITS((GLOBAL u32x4 *)array + vector, value.bits); }

// For the last block: elements from `count` on read as zero and are not written.
DEVICE Vector load_before(const GLOBAL T *array, u64 vector, u64 count) {
    Vector loaded;
#pragma unroll
    for (u32 lane = 0; lane < LANES; lane++)
        loaded.at[lane] = vector * LANES + lane < count ? array[vector * LANES + lane] : 0;
    return loaded;
}

DEVICE void store_before(GLOBAL T *array, u64 vector, u64 count, Vector value) {
#pragma unroll
    for (u32 lane = 0; lane < LANES; lane++)
        if (vector * LANES + lane < count) array[vector * LANES + lane] = value.at[lane];
}
