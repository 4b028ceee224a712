// Replace this with your own miner. Its flags: --batches N, --dataset-mib N, --pack main|hourly, --serve.

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <iostream>
#include <string>
#include <vector>

#include "kernel.h"

static void require(bool holds, const char* complaint) {
    if (holds) return;
    fprintf(stderr, "%s\n", complaint);
    exit(2);
}

#ifdef __CUDACC__
const u32 BATCH = 1 << 24;
static void check(cudaError_t status) { require(status == cudaSuccess, cudaGetErrorString(status)); }
static u32* allocate(size_t words) {
    u32* memory;
    check(cudaMalloc(&memory, 4 * words));
    return memory;
}
static void copy(u32* to, const u32* from, size_t words) { check(cudaMemcpy(to, from, 4 * words, cudaMemcpyDefault)); }
#define RUN(kernel, threads, ...) \
    (kernel<<<((threads) + 255) / 256, 256>>>(__VA_ARGS__), check(cudaGetLastError()), check(cudaDeviceSynchronize()))
#else
const u32 BATCH = 1 << 11;
static u32* allocate(size_t words) { return new u32[words]; }
static void copy(u32* to, const u32* from, size_t words) { memcpy(to, from, 4 * words); }
#define RUN(kernel, threads, ...) kernel(__VA_ARGS__)
#endif

static u32 read_word(const u32* from) {
    u32 value;
    copy(&value, from, 1);
    return value;
}

static bool report(const char* name, bool passed) {
    printf("%s: %s\n", name, passed ? "PASS" : "FAIL");
    return passed;
}

int main(int argc, char** argv) {
    int batches = 20, mib = 1024, hourly = 0, serve = 0;
    for (int i = 1; i < argc; i++) {
        const std::string flag = argv[i];
        if (flag == "--serve") serve = 1;
        else if (flag == "--batches" && i + 1 < argc) batches = atoi(argv[++i]);
        else if (flag == "--dataset-mib" && i + 1 < argc) mib = atoi(argv[++i]);
        else if (flag == "--pack" && i + 1 < argc) hourly = !strcmp(argv[++i], "hourly");
        else require(false, "usage: miner [--batches N] [--dataset-mib N] [--pack main|hourly] [--serve]");
    }
    require(mib > 0 && mib <= 8192 && !(mib & (mib - 1)), "--dataset-mib takes a power of two, up to 8192");

    const u32 words = u32(mib) << 18;
    std::vector<u32> cache(CACHE_WORDS);
    for (u32 i = 1; i < CACHE_WORDS; i++) cache[i] = mix(cache[i - 1] + i);
    u32 *on_device = allocate(CACHE_WORDS), *dataset = INLINE ? on_device : allocate(words), *out = allocate(BATCH);
    copy(on_device, cache.data(), CACHE_WORDS);
    if (!INLINE) RUN(fill, words / ITEM_WORDS, dataset, on_device, words / ITEM_WORDS, hourly);

    if (serve) {  // a nonce on each line, and its hash in reply
        printf("ready dataset %d MiB prepare %d\n", mib, system("command -v nvcc >/dev/null") == 0);
        for (std::string line; fflush(stdout), std::getline(std::cin, line) && line != "quit";) {
            RUN(search, 1, out, dataset, words, u32(strtoul(line.c_str(), nullptr, 10)), 1, hourly);
            printf("%08x\n", read_word(out));
        }
        return 0;
    }

    // The host works each answer out from the cache alone, so it shares no dataset with the device.
    bool cache_right = true, dataset_right = true, vectors_right = true;
    for (u32 i = 0; i < 64; i++) {
        const u32 near = mix(i) % CACHE_WORDS, index = INLINE ? near : mix(i) % words;
        cache_right &= read_word(on_device + near) == cache[near];
        dataset_right &= read_word(dataset + index) == word(item(cache.data(), index / ITEM_WORDS, hourly), index);
    }
    for (int batch = 0; batch <= batches; batch++) {
        const u32 first = batch * BATCH;
        const auto started = std::chrono::steady_clock::now();
        RUN(search, BATCH, out, dataset, words, first, BATCH, hourly);
        const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - started;
        if (batch) printf("batch %d: %.5f Mhash/s\n", batch, BATCH / seconds.count() / 1e6);  // the first warms up
        for (u32 i : {0u, mix(batch) % BATCH, BATCH - 1})
            vectors_right &= read_word(out + i) == hash(cache.data(), words, first + i, hourly, 1);
    }
    int failures = !report("cache check", cache_right);
    failures += !report("dataset self-test", dataset_right);
    failures += !report("vectors", vectors_right);
    return !report("OVERALL", !failures);
}
