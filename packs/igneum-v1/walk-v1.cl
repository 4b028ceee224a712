// Version 1's walk: 64 dependent reads of 128 bytes. With INLINE the table is the cache, and each item is computed.

#define READS 64
#define NEAR(turn) (my_lane() ^ 1 << (turn) % 3)
#define BOARD(n) (ROW_OF(rows, n) + STATE_AT)

DEVICE void fetch(u32 *slice, GLOBAL const u32x4 *RESTRICT table, const Job *job, u32 address, LOCAL u32 *board) {
#if INLINE
    compute_item(slice, table, job, address & job->item_mask, board + 8 * LANES);
#else
    load_words(slice, item_at(table + my_lane(), job, address), SLICE);
#endif
}

DEVICE Block expand_seed(const Job *job, Digest seed) {
    const Digest iv = BLAKE3_IV;
    u32 text[15] = {0};
    Block m = {{0}};
    UNROLL for (int k = 0; k < 14; k++) text[k] = k < 6 ? job->lanes_tag[k] : seed.w[k - 6];
    UNROLL for (int k = 0; k < 14; k++) m.w[k] = straddle(text[k], text[k + 1], 3);
    return compress(iv, m, my_lane(), 53, CHUNK_START | CHUNK_END | ROOT);
}

// (base + x % 7) % 8, on the idle multiplier: the first octal digit of the fraction of x / 7 is the remainder.
DEVICE u32 add_remainder(u32 base, u32 x) { return (mulhi32(x, 0x92492493u) + x * 0x24924924u + (base << 29)) >> 29; }

DEVICE void stir(u32 *four, u32 word) {
    u32 a = four[0] + word;
    u32 b = four[1] ^ a;
    u32 c = four[2] + b * 0x9E3779B1u;
    u32 d = ror32(four[3] ^ c, a);
    a ^= d >> (word & 31);
    b = rol32(b + d, 7);
    c ^= rol32(a, 17);
    four[0] = a, four[1] = b, four[2] = c, four[3] = d + b * c;
}

// A round is cut in two. This part is all that the next address needs: word 1, which the permutation will make word 0.
DEVICE u32 begin_round(u32 *x, const u32 *slice, u32 turn, LOCAL u32 *board) {
    stir(x, slice[0]);
    POST(board, 0, x[1]);
    POSTED();
    x[1] += PEER(board, 0, x[1], NEAR(turn));
    POST(board, 1, x[1]);
    POSTED();
    return PEER(board, 1, x[1], turn + 1);
}

// The rest is done while the next read is under way.
DEVICE void end_round(u32 *x, const u32 *slice, u32 turn, LOCAL u32 *board) {
    u32 old[16];
    UNROLL for (int t = 1; t < 4; t++) stir(x + 4 * t, slice[t]);
    UNROLL for (int k = 0; k < 16; k++) old[k] = x[k];
    UNROLL for (int k = 0; k < 16; k++) x[k] = old[(5 * k + 1) % 16];
    UNROLL for (int k = 1; k < 4; k++) POST(board, 1 + k, x[k]);
    POSTED();
    const u32 far = add_remainder(my_lane() + 1, x[1]);
    x[1] ^= PEER(board, 2, x[1], far);
    x[2] += rol32(PEER(board, 3, x[2], NEAR(turn)), 11);
    x[3] ^= rol32(PEER(board, 4, x[3], far), 23);
}

DEVICE void walk(State *states, GLOBAL const u32x4 *RESTRICT table, const Job *job, LOCAL u32 *rows) {
    u32 slices[NONCES][SLICE], next[NONCES][SLICE], addresses[NONCES];
    UNROLL for (int n = 0; n < NONCES; n++) {
        const u32 *x = states[n].w;
        states[n].block[0] = expand_seed(job, SEED_IN(ROW_OF(rows, n)));
        POST(BOARD(n), 2, x[0]);
        POST(BOARD(n), 3, x[8]);
        POSTED();
        fetch(slices[n], table, job, PEER(BOARD(n), 2, x[0], 0) ^ PEER(BOARD(n), 3, x[8], 4), BOARD(n));
    }
    UNROLL for (int n = 0; n < NONCES; n++) addresses[n] = begin_round(states[n].w, slices[n], 0, BOARD(n));
    // Three rounds to a turn of the loop make each one's neighbour a constant.
    UNROLL_BY((COMPACT ? 1 : 3)) for (u32 step = 0; step < READS - 1; step++) {
        const u32 turn = step + 1;
        UNROLL for (int n = 0; n < NONCES; n++) fetch(next[n], table, job, addresses[n], BOARD(n));
        UNROLL for (int n = 0; n < NONCES; n++) end_round(states[n].w, slices[n], turn - 1, BOARD(n));
        UNROLL for (int n = 0; n < NONCES; n++) {
            UNROLL for (int k = 0; k < SLICE; k++) slices[n][k] = next[n][k];
            addresses[n] = begin_round(states[n].w, slices[n], turn, BOARD(n));
        }
    }
    UNROLL for (int n = 0; n < NONCES; n++) end_round(states[n].w, slices[n], READS - 1, BOARD(n));
}
