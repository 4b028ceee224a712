// Version 1's walk: 64 dependent reads of 128 bytes. With INLINE the table is the cache, and each item is computed.

#define NEAR(turn) (my_lane() ^ 1 << (turn) % 3)
#define BOARD(n) (ROW_OF(rows, n) + STATE_AT)

DEVICE void fetch(u32 *slice, GLOBAL const u32x4 *RESTRICT table, const Job *job, u32 address, LOCAL u32 *board) {
#if INLINE
    compute_item(slice, table, job, address & job->item_mask, board + 8 * LANES);
#else
    load_words(slice, item_at(table + my_lane(), job, address), SLICE);
#endif
}

DEVICE void end_round(u32 *x, const u32 *slice, u32 turn, LOCAL u32 *board) {
    stir_rest(x, slice);
    exchange(x, NEAR(turn), board);
}

DEVICE void walk(State *states, GLOBAL const u32x4 *RESTRICT table, const Job *job, LOCAL u32 *rows) {
    u32 slices[NONCES][SLICE], next[NONCES][SLICE], addresses[NONCES];
    UNROLL for (int n = 0; n < NONCES; n++) {
        states[n].block[0] = expand_seed(job, SEED_IN(ROW_OF(rows, n)), my_lane());
        fetch(slices[n], table, job, first_address(states[n].w, BOARD(n)), BOARD(n));
    }
    UNROLL for (int n = 0; n < NONCES; n++) addresses[n] = begin_round(states[n].w, slices[n], 0, NEAR(0), BOARD(n));
    // Three rounds to a turn of the loop make each one's neighbour a constant.
    UNROLL_BY((COMPACT ? 1 : 3)) for (u32 step = 0; step < READS - 1; step++) {
        const u32 turn = step + 1;
        UNROLL for (int n = 0; n < NONCES; n++) fetch(next[n], table, job, addresses[n], BOARD(n));
        UNROLL for (int n = 0; n < NONCES; n++) end_round(states[n].w, slices[n], turn - 1, BOARD(n));
        UNROLL for (int n = 0; n < NONCES; n++) {
            UNROLL for (int k = 0; k < SLICE; k++) slices[n][k] = next[n][k];
            addresses[n] = begin_round(states[n].w, slices[n], turn, NEAR(turn), BOARD(n));
        }
    }
    UNROLL for (int n = 0; n < NONCES; n++) end_round(states[n].w, slices[n], READS - 1, BOARD(n));
}
