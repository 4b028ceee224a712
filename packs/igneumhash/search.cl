// IgneumHash for a tile of nonces a block. The version's own file follows, and supplies `walk`.
//
// The walk wants 8 threads a nonce and BLAKE3 wants one, so each nonce has a row of shared memory through which
// its state changes hands without leaving the chip. While one block hashes, its neighbours keep the memory busy.

#define GROUPS (THREADS / LANES)
#define TILE (GROUPS * NONCES)  // each group of lanes walks NONCES nonces at once
#define STATE_WORDS (ITEM_BYTES == 128 ? 16 : 32)

// A row is the mix's message behind one byte of padding: tag, seed, state, zeros. Its odd length spreads the banks.
#define SEED_AT 5
#define STATE_AT 13
#define ZEROS_AT (STATE_AT + LANES * STATE_WORDS)
#define ROW_WORDS (ZEROS_AT + 4)
#define MIX_BLOCKS (ROW_WORDS / 16)

// From the seed in each of this group's rows, which lie GROUPS apart, to the lane's final state.
// Until then the rows' state areas serve as boards.
DEVICE void walk(u32 state[NONCES][STATE_WORDS], GLOBAL const u32x4 *RESTRICT table, const Job *job, LOCAL u32 *rows);
#define ROW_OF(rows, n) ((rows) + (n) * GROUPS * ROW_WORDS)

DEVICE void start(LOCAL u32 *row, const Job *job, u64 nonce) {
    u32 seed[8], m[16] = {0};
    UNROLL for (int k = 0; k < 8; k++) seed[k] = job->seed_chain[k], m[k] = job->header[k];
    m[8] = big_endian((u32)(nonce >> 32)), m[9] = big_endian((u32)nonce);
    absorb(seed, m, 0, 40, CHUNK_END | ROOT);
    UNROLL for (int k = 0; k < 5; k++) row[k] = job->mix_tag[k];
    UNROLL for (int k = 0; k < 8; k++) row[SEED_AT + k] = seed[k];
    UNROLL for (int k = 0; k < 4; k++) row[ZEROS_AT + k] = 0;
}

// Version 15's message runs one block into a second chunk, so it ends with a parent node.
DEVICE void hash_row(u32 *mix, LOCAL const u32 *row) {
    const u32 iv[8] = BLAKE3_IV;
    const bool two_chunks = MIX_BLOCKS > 16;
    u32 left[8], m[16];
    UNROLL for (int k = 0; k < 8; k++) mix[k] = left[k] = iv[k];
    UNROLL_BY(1) for (u32 block = 0; block < MIX_BLOCKS; block++) {
        bool last = block == MIX_BLOCKS - 1;
        UNROLL for (int k = 0; k < 8; k++) if (two_chunks && last) left[k] = mix[k], mix[k] = iv[k];
        UNROLL for (int k = 0; k < 16; k++) m[k] = straddle(row[16 * block + k], row[16 * block + k + 1], 1);
        u32 flags = (block % 16 ? 0 : CHUNK_START) | (last || block == 15 ? CHUNK_END : 0);
        absorb(mix, m, block / 16, last ? 51 : 64, flags | (last && !two_chunks ? ROOT : 0));
    }
    if (two_chunks) {
        UNROLL for (int k = 0; k < 8; k++) m[k] = left[k], m[8 + k] = mix[k], mix[k] = iv[k];
        absorb(mix, m, 0, 64, PARENT | ROOT);
    }
}

DEVICE void finish(u32 *hash, LOCAL u32 *row, const Job *job) {
    u32 text[17], m[16];
#if ITEM_BYTES == 256
    // Version 15 hashes the period's key where version 1 has the seed.
    UNROLL for (int k = 0; k < 8; k++) text[1 + k] = row[SEED_AT + k], row[SEED_AT + k] = job->period_key[k];
    hash_row(text + 9, row);
#else
    hash_row(text + 9, row);
    UNROLL for (int k = 0; k < 8; k++) text[1 + k] = row[SEED_AT + k];
#endif
    text[0] = job->final_carry;
    UNROLL for (int k = 0; k < 8; k++) hash[k] = job->final_chain[k];
    UNROLL for (int k = 0; k < 16; k++) m[k] = straddle(text[k], text[k + 1], 3);
    absorb(hash, m, 0, 64, 0);
    UNROLL for (int k = 0; k < 16; k++) m[k] = k ? 0 : text[16] >> 24;
    absorb(hash, m, 0, 1, CHUNK_END | ROOT);
}

KERNEL_OF(THREADS, RESIDENT)
search(GLOBAL const u32x4 *RESTRICT table, GLOBAL u32x4 *RESTRICT hashes, Job job, u64 first, u32 count) {
    SHARED u32 rows[TILE * ROW_WORDS];
    // A warp belongs to one scheduler, so the blocks take turns in which of theirs does the hashing.
    const u32 mine = (thread_id() + (block_id() * 0x9E3779B1u >> 24) * 32) % THREADS;
    const u32 index = block_id() * TILE + mine;
    if (mine < TILE) start(rows + mine * ROW_WORDS, &job, first + index);
    sync_block();

    u32 state[NONCES][STATE_WORDS];
    LOCAL u32 *ours = rows + thread_id() / LANES * ROW_WORDS;
    walk(state, table, &job, ours);
    sync_lanes();
    UNROLL for (int n = 0; n < NONCES; n++) {
        UNROLL for (int k = 0; k < STATE_WORDS; k++) ROW_OF(ours, n)[STATE_AT + my_lane() * STATE_WORDS + k] = state[n][k];
    }
    sync_block();

    if (mine < TILE && index < count) {
        u32 hash[8];
        finish(hash, rows + mine * ROW_WORDS, &job);
        store_words(hashes + 2 * (u64)index, hash, 8);
    }
}
