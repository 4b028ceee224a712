// IgneumHash for a tile of nonces a block. The version's own file follows, and supplies `walk`.
//
// The walk wants 8 threads a nonce and BLAKE3 wants one, so each nonce has a row of shared memory through which
// its state changes hands without leaving the chip. While one block hashes, its neighbours keep the memory busy.

#define GROUPS (THREADS / LANES)
#define TILE (GROUPS * NONCES)  // each group of lanes walks NONCES nonces at once
#define STATE_WORDS (ITEM_BYTES == 128 ? 16 : 32)

// A row is the mix's message behind one byte of padding: tag, seed, state, zeros. Its odd length spreads the banks.
#define SEED_IN(row) (*(LOCAL Digest *)((row) + 5))
#define STATE_AT 13
#define ZEROS_AT (STATE_AT + LANES * STATE_WORDS)
#define ROW_WORDS (ZEROS_AT + 4)
#define MIX_BLOCKS (ROW_WORDS / 16)

typedef union {
    u32 w[STATE_WORDS];
    Block block[STATE_WORDS / 16];
} State;

// From the seed in each of this group's rows, which lie GROUPS apart, to the lane's final state.
// Until then the rows' state areas serve as boards.
DEVICE void walk(State *states, GLOBAL const u32x4 *RESTRICT table, const Job *job, LOCAL u32 *rows);
#define ROW_OF(rows, n) ((rows) + (n) * GROUPS * ROW_WORDS)

DEVICE void start(LOCAL u32 *row, const Job *job, u64 nonce) {
    SEED_IN(row) = hash_nonce(job, nonce);
    UNROLL for (int k = 0; k < 5; k++) row[k] = job->mix_tag[k];
    UNROLL for (int k = 0; k < 4; k++) row[ZEROS_AT + k] = 0;
}

// Version 15's message runs one block into a second chunk, so it ends with a parent node.
DEVICE Digest hash_row(LOCAL const u32 *row) {
    const Digest iv = BLAKE3_IV;
    const bool two_chunks = MIX_BLOCKS > 16;
    Digest chain = iv;
    Block m, chunks;
    UNROLL_BY(1) for (u32 block = 0; block < MIX_BLOCKS; block++) {
        bool last = block == MIX_BLOCKS - 1;
        if (two_chunks && last) chunks.part[0] = chain, chain = iv;
        UNROLL for (int k = 0; k < 16; k++) m.w[k] = straddle(row[16 * block + k], row[16 * block + k + 1], 1);
        u32 flags = (block % 16 ? 0 : CHUNK_START) | (last || block == 15 ? CHUNK_END : 0);
        chain = compress(chain, m, block / 16, last ? 51 : 64, flags | (last && !two_chunks ? ROOT : 0)).part[0];
    }
    if (!two_chunks) return chain;
    chunks.part[1] = chain;
    return compress(iv, chunks, 0, 64, PARENT | ROOT).part[0];
}

DEVICE Digest finish(LOCAL u32 *row, const Job *job) {
    Block text;
#if ITEM_BYTES == 256
    // Version 15 hashes the period's key where version 1 has the seed.
    text.part[0] = SEED_IN(row), SEED_IN(row) = job->period_key;
    text.part[1] = hash_row(row);
#else
    text.part[1] = hash_row(row);
    text.part[0] = SEED_IN(row);
#endif
    return hash_mix(job, text);
}

KERNEL_OF(THREADS, RESIDENT)
search(GLOBAL const u32x4 *RESTRICT table, Job job, u64 first, u32 count, OUTPUT_PARAMETERS) {
    SHARED u32 rows[TILE * ROW_WORDS];
    const u32 mine = thread_id(), index = block_id() * TILE + mine;  // the nonce that this thread starts and finishes
    if (mine < TILE) start(rows + mine * ROW_WORDS, &job, first + index);
    sync_block();

    State states[NONCES];
    LOCAL u32 *ours = rows + thread_id() / LANES * ROW_WORDS;
    walk(states, table, &job, ours);
    sync_lanes();
    UNROLL for (int n = 0; n < NONCES; n++) ((LOCAL State *)(ROW_OF(ours, n) + STATE_AT))[my_lane()] = states[n];
#if IS_NVIDIA
    // Warps with nothing to hash leave without waiting, and their registers go to the next block.
    if (mine >= (TILE + 31) / 32 * 32) {
        asm volatile("bar.arrive 1, %0;" ::"n"(THREADS) : "memory");
        return;
    }
    asm volatile("bar.sync 1, %0;" ::"n"(THREADS) : "memory");
#else
    sync_block();
#endif

    if (mine < TILE && index < count) {
        Digest hash = finish(rows + mine * ROW_WORDS, &job);
        report(leads, hashes, limit, index, hash.w);
    }
}
