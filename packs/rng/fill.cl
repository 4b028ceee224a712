// Fills `bytes` bytes with the sequence VALUES, starting SHIFT words into its vector `first`.
//
// A block writes THREADS * STEPS vectors. Its threads form teams, and a team writes its own run of them, one vector
// for each thread and step. In the tile layout the block is one team; in the chunk layout a team is 8 threads.

#define TILE (THREADS * STEPS)

DEVICE void store_part(GLOBAL u8 *out, u32x4 v, u32 bytes) {
#pragma unroll 1
    for (u32 i = 0; i < bytes; i++) out[i] = (u8)((i & 8 ? (i & 4 ? v.w : v.z) : (i & 4 ? v.y : v.x)) >> (i & 3) * 8);
}

KERNEL_OF(THREADS, 1) fill(GLOBAL u32x4 *RESTRICT out, u64 bytes, u64 first, Generator g, u32 team) {
    const u64 tile = (u64)block_id() * TILE;
    const u32 lane = thread_id() & (team - 1), mine = (thread_id() - lane) * STEPS + lane;
    u32x4 values[STEPS];
#pragma unroll
    for (u32 step = 0; step < STEPS; step++) values[step] = VALUES(first + tile + (mine + step * team), g);

#if SHIFT
    // Each vector takes its last words from the next, so that every store stays whole and aligned.
    SHARED u32 heads[3][TILE + 1];
#define SHARE(at, v) (heads[0][at] = v.x, SHIFT > 1 ? heads[1][at] = v.y : 0, SHIFT > 2 ? heads[2][at] = v.z : 0)
#pragma unroll
    for (u32 step = 0; step < STEPS; step++) SHARE(mine + step * team, values[step]);
    if (thread_id() == 0) {
        const u32x4 beyond = VALUES(first + tile + TILE, g);
        SHARE(TILE, beyond);
    }
    sync_block();
#pragma unroll
    for (u32 step = 0; step < STEPS; step++) {
#pragma unroll
        for (u32 word = 0; word < SHIFT; word++) {
            const u32x4 v = values[step];
            values[step] = make_u32x4(v.y, v.z, v.w, heads[word][mine + step * team + 1]);
        }
    }
#endif

    out += tile;
    const u64 left = bytes - tile * 16;
    if (left >= TILE * 16) {
#pragma unroll
        for (u32 step = 0; step < STEPS; step++) out[mine + step * team] = values[step];
        return;
    }
#pragma unroll
    for (u32 step = 0; step < STEPS; step++) {
        const u32 at = mine + step * team;
        if (at < (u32)left / 16) out[at] = values[step];
        if (at == (u32)left / 16) store_part((GLOBAL u8 *)(out + at), values[step], (u32)left % 16);
    }
}
