// The sum of x, or of x * y if DOT, in two launches: a part for each block, then the parts.
// There are no atomics, so the order of the additions, and the result, never change.

#define TERM(x, y) (DOT ? (x) * (y) : (x))

KERNEL_OF(THREADS, 1) sum_tiles(GLOBAL T *parts, const GLOBAL T *RESTRICT x, const GLOBAL T *RESTRICT y, u64 count) {
    SHARED T scratch[THREADS];
    const u64 tile = THREADS * VECTORS * ROUNDS, first = block_id() * tile + thread_id();
    T sum = 0;
    if ((block_id() + 1) * tile * LANES <= count) {
        for (u32 round = 0; round < ROUNDS; round++) {
            Vector xs[VECTORS], ys[VECTORS];
#pragma unroll
            for (u32 v = 0; v < VECTORS; v++) {
                xs[v] = load_once(x, first + (round * VECTORS + v) * THREADS);
                ys[v] = DOT ? load_once(y, first + (round * VECTORS + v) * THREADS) : xs[v];
            }
#pragma unroll
            for (u32 i = 0; i < VECTORS * LANES; i++)
                sum += TERM(xs[i / LANES].at[i % LANES], ys[i / LANES].at[i % LANES]);
        }
    } else {
#pragma unroll 8
        for (u64 i = block_id() * tile * LANES + thread_id(); i < count; i += THREADS) sum += TERM(x[i], y[i]);
    }
    sum = block_sum(sum, scratch);
    if (thread_id() == 0) parts[block_id()] = sum;
}

KERNEL_OF(THREADS, 1) sum_parts(GLOBAL T *total, const GLOBAL T *RESTRICT parts, u32 count) {
    SHARED T scratch[THREADS];
    T sum = 0;
#pragma unroll 8
    for (u32 i = thread_id(); i < count; i += THREADS) sum += parts[i];
    sum = block_sum(sum, scratch);
    if (thread_id() == 0) *total = sum;
}
