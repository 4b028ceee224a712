// A scan for any device, in three launches that never wait for one another's blocks:
// the sum of each tile, the scan of those sums, and the scan of each tile. It reads the input twice.

#define TILE (THREADS * VECTORS)  // in vectors

DEVICE Vector fetch(const GLOBAL u32 *in, u64 vector, u64 count) {
    return (vector + 1) * LANES <= count ? load(in, vector) : load_before(in, vector, count);
}

// The sum of the earlier threads' values. scratch[THREADS + 16] gets the sum of all.
DEVICE u32 sum_before(u32 value, LOCAL u32 scratch[THREADS + 17]) {
    const u32 me = thread_id(), run = THREADS / 16;
    sync_block();
    scratch[me] = value;
    sync_block();
    if (me < 16) {
        u32 sum = 0;
        for (u32 i = me * run; i < (me + 1) * run; i++) scratch[i] = sum += scratch[i];
        scratch[THREADS + me] = sum;
    }
    sync_block();
    u32 before = scratch[me] - value;
    for (u32 i = 0; i < 16; i++) before += i < me / run ? scratch[THREADS + i] : 0;
    if (me == THREADS - 1) scratch[THREADS + 16] = before + value;
    sync_block();
    return before;
}

KERNEL_OF(THREADS, 1) sum_tiles(GLOBAL u32 *sums, const GLOBAL u32 *RESTRICT in, u64 count) {
    SHARED u32 scratch[THREADS];
    u32 sum = 0;
#pragma unroll
    for (u32 v = 0; v < VECTORS; v++) {
        const Vector x = fetch(in, (u64)block_id() * TILE + v * THREADS + thread_id(), count);
        sum += x.at[0] + x.at[1] + x.at[2] + x.at[3];
    }
    sum = block_sum(sum, scratch);
    if (thread_id() == 0) sums[block_id()] = sum;
}

// One block. Each tile's sum becomes the sum of the tiles before it.
KERNEL_OF(THREADS, 1) scan_sums(GLOBAL u32 *RESTRICT carries, const GLOBAL u32 *RESTRICT sums, u32 tiles) {
    SHARED u32 scratch[THREADS + 17];
    const u32 run = (tiles + THREADS - 1) / THREADS, first = thread_id() * run, end = min(first + run, tiles);
    u32 sum = 0;
    for (u32 i = first; i < end; i++) sum += sums[i];
    sum = sum_before(sum, scratch);
    for (u32 i = first; i < end; i++) {
        carries[i] = sum;
        sum += sums[i];
    }
}

KERNEL_OF(THREADS, 1)
scan_tiles(GLOBAL u32 *RESTRICT out, const GLOBAL u32 *RESTRICT in, const GLOBAL u32 *carries, u64 count) {
    SHARED u32 scratch[THREADS + 17];
    u32 carry = carries[block_id()];
    for (u32 v = 0; v < VECTORS; v++) {
        const u64 vector = (u64)block_id() * TILE + v * THREADS + thread_id();
        Vector x = fetch(in, vector, count);
        u32 sum = carry + sum_before(x.at[0] + x.at[1] + x.at[2] + x.at[3], scratch);
#pragma unroll
        for (u32 lane = 0; lane < LANES; lane++) x.at[lane] = sum += x.at[lane];
        if ((vector + 1) * LANES <= count) store(out, vector, x);
        else store_before(out, vector, count, x);
        carry += scratch[THREADS + 16];
    }
}
