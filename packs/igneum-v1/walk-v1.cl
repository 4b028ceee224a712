// Version 1's walk: 64 dependent reads of 128 bytes. With INLINE the table is the cache, and each item is computed.

#define READS 64

DEVICE void fetch(u32 *slice, GLOBAL const u32x4 *RESTRICT table, const Job *job, u32 address, LOCAL u32 *board) {
#if INLINE
    compute_item(slice, table, job, address & job->item_mask, board + 8 * LANES);
#else
    load_words(slice, item_at(table + my_lane(), job, address), SLICE);
#endif
}

DEVICE void expand_seed(u32 *state, const Job *job, LOCAL const u32 *seed) {
    const u32 iv[8] = BLAKE3_IV;
    u32 text[15] = {0}, m[16] = {0};
    UNROLL for (int k = 0; k < 6; k++) text[k] = job->lanes_tag[k];
    UNROLL for (int k = 0; k < 8; k++) text[6 + k] = seed[k];
    UNROLL for (int k = 0; k < 14; k++) m[k] = straddle(text[k], text[k + 1], 3);
    compress(state, iv, m, my_lane(), 53, CHUNK_START | CHUNK_END | ROOT);
}

// (base + x % 7) % 8, on the idle multiplier: the first octal digit of the fraction of x / 7 is the remainder.
DEVICE u32 add_remainder(u32 base, u32 x) { return (mulhi32(x, 0x92492493u) + x * 0x24924924u + (base << 29)) >> 29; }

DEVICE void stir(u32 *state, const u32 *slice) {
    u32 stirred[16];
    UNROLL for (int t = 0; t < 4; t++) {
        u32 a = state[4 * t] + slice[t];
        u32 b = state[4 * t + 1] ^ a;
        u32 c = state[4 * t + 2] + b * 0x9E3779B1u;
        u32 d = ror32(state[4 * t + 3] ^ c, a);
        a ^= d >> (slice[t] & 31);
        b = rol32(b + d, 7);
        c ^= rol32(a, 17);
        stirred[4 * t] = a, stirred[4 * t + 1] = b, stirred[4 * t + 2] = c, stirred[4 * t + 3] = d + b * c;
    }
    UNROLL for (int k = 0; k < 16; k++) state[k] = stirred[(5 * k + 1) % 16];
}

DEVICE void walk(u32 state[NONCES][STATE_WORDS], GLOBAL const u32x4 *RESTRICT table, const Job *job, LOCAL u32 *rows) {
    u32 slices[NONCES][SLICE];
    UNROLL for (int n = 0; n < NONCES; n++) {
        LOCAL u32 *board = ROW_OF(rows, n) + STATE_AT;
        u32 *x = state[n];
        expand_seed(x, job, ROW_OF(rows, n) + SEED_AT);
        POST(board, 4, x[0]);
        POST(board, 5, x[8]);
        POSTED();
        fetch(slices[n], table, job, PEER(board, 4, x[0], 0) ^ PEER(board, 5, x[8], 4), board);
    }
    u32 distance = 1;
    UNROLL_BY(WALK_UNROLL) for (u32 turn = 1; turn <= READS; turn++) {
        const u32 near = my_lane() ^ distance, slot = turn % 2 ? 0 : 4;
        UNROLL for (int n = 0; n < NONCES; n++) {
            LOCAL u32 *board = ROW_OF(rows, n) + STATE_AT;
            u32 *x = state[n];
            stir(x, slices[n]);
            UNROLL for (int k = 0; k < 4; k++) POST(board, slot + k, x[k]);
            POSTED();
            // The next address is one lane's word 0 after the exchange. It goes first, so that the read starts early.
            u32 address = PEER(board, slot, x[0], turn) + PEER(board, slot, x[0], turn ^ distance);
            if (turn < READS) fetch(slices[n], table, job, address, board);
            u32 far = add_remainder(my_lane() + 1, x[1]);
            x[0] += PEER(board, slot, x[0], near);
            x[1] ^= PEER(board, slot + 1, x[1], far);
            x[2] += rol32(PEER(board, slot + 2, x[2], near), 11);
            x[3] ^= rol32(PEER(board, slot + 3, x[3], far), 23);
        }
        distance = distance == 4 ? 1 : 2 * distance;
    }
}
