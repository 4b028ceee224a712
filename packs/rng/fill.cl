// Fills `bytes` bytes with the sequence VALUES, starting SHIFT words into its vector `first`.
//
// A block draws THREADS * STEPS vectors and writes TILE of them: with a SHIFT, the last few only complete the others.
// Its threads form teams of TEAM, and each takes its own run of them, one vector for each thread and step. In the tile
// layout the block is one team; in the chunk layout a team is 8 threads.

// Each vector takes its last words from the next, so that every store stays whole and aligned.
DEVICE u32x4 shifted(u32x4 v, u32x4 next) {
    const u32 words[8] = {v.x, v.y, v.z, v.w, next.x, next.y, next.z, next.w};
    return make_u32x4(words[SHIFT], words[SHIFT + 1], words[SHIFT + 2], words[SHIFT + 3]);
}

// Right for any vector, and for a ragged end.
DEVICE void store_slowly(GLOBAL u32x4 *out, u64 bytes, u64 vector, Generator g) {
    u32x4 v = VALUES(vector, g);
    if (SHIFT) v = shifted(v, VALUES(vector + 1, g));
    if (bytes >= 16) {
        *out = v;
        return;
    }
#pragma unroll 1
    for (u32 i = 0; i < bytes; i++) {
        ((GLOBAL u8 *)out)[i] = (u8)((i & 8 ? (i & 4 ? v.w : v.z) : (i & 4 ? v.y : v.x)) >> (i & 3) * 8);
    }
}

KERNEL_OF(THREADS, RESIDENT)
fill(GLOBAL u32x4 *RESTRICT out, u64 bytes, u64 first, u64 stream, u64 key, u32 range, u32 reject_below) {
    const u64 tile = (u64)block_id() * TILE, start = first + tile, left = bytes - tile * 16;
    const u32 lane = thread_id() & (TEAM - 1), mine = (thread_id() - lane) * STEPS + lane;
    const Generator g = {stream, (u32)key, (u32)(key >> 32), range, reject_below, 0};
    out += tile + mine;

    // In a whole tile with no carry, only the counter's low word varies, which spares Philox two of its products.
    const bool plain = left >= TILE * 16 && (u32)start <= 0u - THREADS * STEPS;
    // A thread that should have rejected a draw starts again, unless a neighbour has taken its words.
    u32 lowest = ~0u;
    Generator hasty = g;
    hasty.lowest = SHIFT ? 0 : &lowest;
#define HASTY(step) VALUES(start >> 32 << 32 | ((u32)start + mine + (step) * TEAM), hasty)
#if SHIFT
    // By step and thread. After a team's last thread comes its first, a step later, and in the end the next team.
    SHARED u32 heads[SHIFT][THREADS * STEPS];
#define HEAD(word, at) heads[(word) % SHIFT][at]
    u32x4 values[STEPS];
#pragma unroll
    for (u32 step = 0; step < STEPS; step++) {
        const u32 at = step * THREADS + thread_id();
        values[step] = HASTY(step);
        HEAD(2, at) = values[step].z, HEAD(1, at) = values[step].y, HEAD(0, at) = values[step].x;
    }
    sync_block();
    const u32 next = thread_id() + 1, wrap = lane == TEAM - 1 ? THREADS - TEAM : 0;
    if (plain) {
#pragma unroll
        for (u32 step = 0; step < STEPS; step++) {
            const u32 at = step == STEPS - 1 && lane == TEAM - 1 ? next : step * THREADS + next + wrap;
            if (step < STEPS - 1 || mine + step * TEAM < TILE) {
                out[step * TEAM] = shifted(values[step], make_u32x4(HEAD(0, at), HEAD(1, at), HEAD(2, at), 0));
            }
        }
        return;
    }
#else
    if (plain) {
#pragma unroll
        for (u32 step = 0; step < STEPS; step++) out[step * TEAM] = HASTY(step);
        if (lowest >= reject_below) return;
    }
#endif
#pragma unroll 1
    for (u32 step = 0; step < STEPS; step++) {
        const u32 at = mine + step * TEAM;
        if (at < TILE && 16 * at < left) store_slowly(out + step * TEAM, left - 16 * at, start + at, g);
    }
}
