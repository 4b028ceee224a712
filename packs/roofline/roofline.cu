// Reads each element once, takes it through `steps` multiply-adds, and writes one sum for each block.
// The inputs are small whole numbers, so every step is exact in every type and the sum counts the steps.
// `steps` and `factor` are arguments: no compiler can shorten the chain.

#define VECTORS (CHAINS / LANES)

#define STEP() _Pragma("unroll") for (u32 i = 0; i < CHAINS; i++) x[i] = x[i] * factor + offset

KERNEL_OF(THREADS, RESIDENT)
chains(GLOBAL i32 *sums, const GLOBAL T *RESTRICT in, u64 count, u32 steps, T factor, T offset) {
    SHARED i32 scratch[THREADS];
    const u64 first = (u64)block_id() * THREADS * VECTORS + thread_id();
    T x[CHAINS];
    if ((u64)(block_id() + 1) * THREADS * CHAINS <= count) {
#pragma unroll
        for (u32 v = 0; v < VECTORS; v++) {
            const Vector loaded = load(in, first + v * THREADS);
#pragma unroll
            for (u32 lane = 0; lane < LANES; lane++) x[v * LANES + lane] = loaded.at[lane];
        }
    } else {
        const u64 start = (u64)block_id() * THREADS * CHAINS + thread_id();
#pragma unroll
        for (u32 i = 0; i < CHAINS; i++) x[i] = start + i * THREADS < count ? in[start + i * THREADS] : 0;
    }

#pragma unroll 1
    for (u32 left = steps / UNROLL; left; left--) {
#pragma unroll
        for (u32 step = 0; step < UNROLL; step++) STEP();
    }
#pragma unroll 1
    for (u32 left = steps % UNROLL; left; left--) STEP();

    T sum = 0;
#pragma unroll
    for (u32 i = 0; i < CHAINS; i++) sum += x[i];
    const i32 total = block_sum((i32)(sum * (T)UNITS), scratch);
    if (thread_id() == 0) sums[block_id()] = total;
}
