// The sum of x, or of x * y if DOT, in two launches: a part for each block, then the parts.
// There are no atomics, so the order of the additions, and the result, never change.

#define TERM(x, y) (DOT ? (x) * (y) : (x))
#define TILE (THREADS * VECTORS * ROUNDS)  // in vectors

// A thread's share of its block's tile, without the vectors from `end` on.
DEVICE T sum_share(const GLOBAL T *x, const GLOBAL T *y, u32 end) {
    T sum = 0;
    for (u32 round = 0; round < ROUNDS; round++) {
        Vector xs[VECTORS], ys[VECTORS];
#pragma unroll
        for (u32 v = 0; v < VECTORS; v++) {
            // The remainder only tells the compiler the range.
            const u32 vector = (round * VECTORS + v) * THREADS + thread_id() % THREADS;
            xs[v].bits = ys[v].bits = make_u32x4(0, 0, 0, 0);
            if (vector < end) xs[v] = load_once(x, (u64)block_id() * TILE + vector);
            if (vector < end && DOT) ys[v] = load_once(y, (u64)block_id() * TILE + vector);
        }
#pragma unroll
        for (u32 i = 0; i < VECTORS * LANES; i++) sum += TERM(xs[i / LANES].at[i % LANES], ys[i / LANES].at[i % LANES]);
    }
    return sum;
}

KERNEL_OF(THREADS, 1) sum_tiles(GLOBAL T *parts, const GLOBAL T *RESTRICT x, const GLOBAL T *RESTRICT y, u64 count) {
    SHARED T scratch[THREADS];
    // Whole tiles get a copy without the tests. The last keeps its wide loads: the launch waits for that block.
    const u64 left = count / LANES - (u64)block_id() * TILE, odd = count / LANES * LANES + thread_id();
    T sum = left >= TILE ? sum_share(x, y, TILE) : sum_share(x, y, left);
    if (block_id() == 0 && odd < count) sum += TERM(x[odd], y[odd]);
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
