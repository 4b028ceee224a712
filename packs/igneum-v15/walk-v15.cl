// Version 15's walk: 16 batches of 16 reads of 256 bytes, each followed by the period's program.

DEVICE void run_program(u32 *r);  // generated

DEVICE void expand_seed(u32 *state, const Job *job, LOCAL const u32 *seed) {
    u32 chain[8] = BLAKE3_IV, m[16];
    UNROLL for (int k = 0; k < 5; k++) m[k] = job->init_tag[k];
    UNROLL for (int k = 0; k < 8; k++) m[5 + k] = job->period_key[k];
    UNROLL for (int k = 0; k < 3; k++) m[13 + k] = seed[k];
    absorb(chain, m, 0, 64, CHUNK_START);
    // The first output block moves down to make room for the second: one copy of BLAKE3 compiles faster than two.
    UNROLL for (int k = 0; k < 16; k++) state[16 + k] = 0;
    UNROLL_BY(1) for (u32 block = 0; block < 2; block++) {
        UNROLL for (int k = 0; k < 16; k++) state[k] = state[16 + k], m[k] = k < 5 ? seed[3 + k] : 0;
        compress(state + 16, chain, m, 2 * my_lane() + block, 20, CHUNK_END | ROOT);
    }
}

DEVICE void walk(u32 state[NONCES][STATE_WORDS], GLOBAL const u32x4 *RESTRICT table, const Job *job, LOCAL u32 *rows) {
    LOCAL u32 *board = rows + STATE_AT;
    GLOBAL const u32x4 *column = table + my_lane() * (SLICE / 4);
    u32 *r = state[0];
    expand_seed(r, job, rows + SEED_AT);
    UNROLL_BY(1) for (u32 batch = 0; batch < 16; batch++) {
        const u32 slot = batch % 2 * 4;
        UNROLL for (int group = 0; group < 4; group++) POST(board, slot + group, r[8 * group]);
        POSTED();
        UNROLL for (int group = 0; group < 4; group++) {
            const u32 source = r[8 * group];
            UNROLL for (int read = 0; read < 4; read++) {
                const int lane = (4 * group + read) % LANES;
                u32 slice[SLICE], address = PEER(board, slot + group, source, lane) ^ job->period_key[lane];
                load_words(slice, item_at(column, job, address), SLICE);
                UNROLL for (int k = 0; k < 8; k++) r[8 * group + k] ^= slice[k] ^ job->period_key[(k + read) % 8];
            }
        }
        run_program(r);
    }
}
