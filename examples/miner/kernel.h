// A toy memory-hard hash: a cache grows into a dataset, and each nonce takes a chain of loads from it.
// One text for CUDA, OpenCL C and the host.

#if defined(__OPENCL_VERSION__)
#define FUNCTION static
#define KERNEL __kernel void
#define GLOBAL __global
#define FOR_EACH(i, n) const u32 i = get_global_id(0); if (i < (n))
#elif defined(__CUDACC__)
#define FUNCTION __host__ __device__ inline
#define KERNEL extern "C" __global__ void
#define GLOBAL
#define FOR_EACH(i, n) const u32 i = blockIdx.x * blockDim.x + threadIdx.x; if (i < (n))
#else
#define FUNCTION inline
#define KERNEL void
#define GLOBAL
#define FOR_EACH(i, n) for (u32 i = 0; i < (n); i++)
#endif

#ifndef INLINE
#define INLINE 0  // 1: the recompute attack, which keeps only the cache
#endif
#ifndef SALT
#define SALT 0u  // stands for the program that changes every hour
#endif

typedef unsigned int u32;

#define CACHE_WORDS (1u << 16)
#define ITEM_WORDS 16u

FUNCTION u32 mix(u32 x) {
    x = (x ^ (x >> 15)) * 0x2c1b3c6du + SALT;
    x = (x ^ (x >> 12)) * 0x297a2d39u;
    return x ^ (x >> 15);
}

FUNCTION u32 item(GLOBAL const u32* cache, u32 index, int hourly) {
    u32 x = mix(index + 1);
    for (int round = 0; round < (hourly ? 0 : 8); round++) x = mix(x ^ cache[x % CACHE_WORDS]);
    return x;
}

FUNCTION u32 word(u32 of_item, u32 index) { return of_item * (2 * (index % ITEM_WORDS) + 1) + index; }

FUNCTION u32 hash(GLOBAL const u32* memory, u32 words, u32 nonce, int hourly, int recompute) {
    u32 x = mix(nonce), y = nonce;
    for (int load = 0; load < (hourly ? 128 : 64); load++) {
        const u32 index = x & (words - 1);
        y = y * 33 + x;
        x = mix(y ^ (recompute ? word(item(memory, index / ITEM_WORDS, hourly), index) : memory[index]));
    }
    return x;
}

KERNEL fill(GLOBAL u32* dataset, GLOBAL const u32* cache, u32 items, int hourly) {
    FOR_EACH(i, items) {
        const u32 x = item(cache, i, hourly);
        for (u32 index = i * ITEM_WORDS; index < (i + 1) * ITEM_WORDS; index++) dataset[index] = word(x, index);
    }
}

KERNEL search(GLOBAL u32* out, GLOBAL const u32* dataset, u32 words, u32 first, u32 count, int hourly) {
    FOR_EACH(i, count) out[i] = hash(dataset, words, first + i, hourly, INLINE);
}
