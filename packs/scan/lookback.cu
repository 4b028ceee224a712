// A scan in one pass, by Merrill and Garland's decoupled look-back. CUDA only: a block waits for earlier
// blocks, which needs them to start in order.
//
// A tile's state is one 64-bit word, so that its flag and its value arrive together.

#define WARPS (THREADS / 32)
#define TILE (THREADS * VECTORS)  // in vectors

enum { EMPTY, OWN_SUM, RUNNING_SUM };

DEVICE void publish(volatile u64 *state, u32 flag, u32 value) { *state = (u64)flag << 32 | value; }

DEVICE u32 warp_scan(u32 value) {
#pragma unroll
    for (u32 step = 1; step < 32; step *= 2) {
        const u32 earlier = __shfl_up_sync(~0u, value, step);
        if (thread_id() % 32 >= step) value += earlier;
    }
    return value;
}

DEVICE u32 warp_sum(u32 value) {
#if __CUDA_ARCH__ >= 800
    return __reduce_add_sync(~0u, value);
#else
    return __shfl_sync(~0u, warp_scan(value), 31);
#endif
}

// One warp adds up the earlier tiles, 32 at a time, back to the nearest that knows its running sum.
DEVICE u32 look_back(const volatile u64 *states) {
    u32 sum = 0;
    for (i32 tile = (i32)block_id() - 1 - (i32)thread_id();; tile -= 32) {
        u64 state;
        do state = tile < 0 ? (u64)RUNNING_SUM << 32 : states[tile];
        while (__any_sync(~0u, state >> 32 == EMPTY));
        const u32 known = __ballot_sync(~0u, state >> 32 == RUNNING_SUM);
        sum += warp_sum(!known || thread_id() < __ffs(known) ? (u32)state : 0);
        if (known) return sum;
    }
}

// `states` must be empty. The kernel empties `next_states` for the next launch.
KERNEL_OF(THREADS, RESIDENT)
scan(u32 *RESTRICT out, const u32 *RESTRICT in, u64 *states, u64 *next_states, u64 count, u32 ahead) {
    SHARED u32 before_warp[WARPS];
    const u32 warp = thread_id() / 32, lane = thread_id() % 32;
    const u64 first = (u64)block_id() * TILE + warp * 32 * VECTORS + lane;
    const bool whole = (u64)(block_id() + 1) * TILE * LANES <= count;

    Vector xs[VECTORS];
    if (whole) {
#pragma unroll
        for (u32 v = 0; v < VECTORS; v++) xs[v] = load(in, first + 32 * v);
    } else {
#pragma unroll
        for (u32 v = 0; v < VECTORS; v++) xs[v] = load_before(in, first + 32 * v, count);
    }
    // A waiting block has no loads in flight. Fetching the tile `ahead` into the L2 keeps the memory busy.
    for (u32 line = thread_id(); ahead && line < TILE / 8; line += THREADS) {
        const u64 later = ((u64)(block_id() + ahead) * TILE + 8 * line) * LANES;
        if (later < count) asm volatile("prefetch.global.L2 [%0];" ::"l"(in + later));
    }

    u32 sum = 0;
#pragma unroll
    for (u32 v = 0; v < VECTORS; v++) sum += xs[v].at[0] + xs[v].at[1] + xs[v].at[2] + xs[v].at[3];
    sum = warp_sum(sum);
    if (lane == 0) before_warp[warp] = sum;
    sync_block();

    if (warp == 0) {
        const u32 own = lane < WARPS ? before_warp[lane] : 0, tile_sum = warp_sum(own);
        if (lane == 0) publish(states + block_id(), OWN_SUM, tile_sum);
        const u32 within = warp_scan(own) - own, before = look_back(states);
        if (lane == 0) {
            publish(states + block_id(), RUNNING_SUM, before + tile_sum);
            next_states[block_id()] = EMPTY;
        }
        if (lane < WARPS) before_warp[lane] = before + within;
    }
    sync_block();

    u32 carry = before_warp[warp];
#pragma unroll
    for (u32 v = 0; v < VECTORS; v++) {
        const u32 own = xs[v].at[0] + xs[v].at[1] + xs[v].at[2] + xs[v].at[3], through = warp_scan(own);
        u32 running = carry + through - own;
#pragma unroll
        for (u32 i = 0; i < LANES; i++) xs[v].at[i] = running += xs[v].at[i];
        carry += __shfl_sync(~0u, through, 31);
        if (whole) store(out, first + 32 * v, xs[v]);
        else store_before(out, first + 32 * v, count, xs[v]);
    }
}
