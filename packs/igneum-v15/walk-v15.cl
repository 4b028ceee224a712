// Version 15's walk: 16 batches of 16 reads of 256 bytes, each followed by the period's program.

DEVICE void run_program(u32 *r);  // generated

DEVICE void expand_seed(State *state, const Job *job, Digest seed) {
    const Digest iv = BLAKE3_IV;
    Block m, rest = {{0}};
    UNROLL for (int k = 0; k < 8; k++) {
        if (k < 5) m.w[k] = job->init_tag[k], rest.w[k] = seed.w[3 + k];
        else m.w[8 + k] = seed.w[k - 5];
        m.w[5 + k] = job->period_key.w[k];
    }
    const Digest chain = compress(iv, m, 0, 64, CHUNK_START).part[0];
    state->block[0] = compress(chain, rest, 2 * my_lane(), 20, CHUNK_END | ROOT);
    state->block[1] = compress(chain, rest, 2 * my_lane() + 1, 20, CHUNK_END | ROOT);
}

DEVICE void walk(State *states, GLOBAL const u32x4 *RESTRICT table, const Job *job, LOCAL u32 *rows) {
    LOCAL u32 *board = rows + STATE_AT;
    GLOBAL const u32x4 *column = table + my_lane() * (SLICE / 4);
    const u32 *key = job->period_key.w;
    u32 *r = states->w, my_key = 0, four_keys[8];
    expand_seed(states, job, SEED_IN(rows));
    UNROLL for (u32 k = 0; k < 8; k++) {
        my_key = my_lane() == k ? key[k] : my_key;
        four_keys[k] = key[k] ^ key[(k + 1) % 8] ^ key[(k + 2) % 8] ^ key[(k + 3) % 8];
    }
    UNROLL_BY(1) for (u32 batch = 0; batch < 16; batch++) {
        const u32 slot = batch % 2 * 4, addresses[4] = {r[0] ^ my_key, r[8] ^ my_key, r[16] ^ my_key, r[24] ^ my_key};
        UNROLL for (int group = 0; group < 4; group++) POST(board, slot + group, addresses[group]);
        POSTED();
        // Rolled, since every period compiles it again. Four reads in flight are enough to fill the memory's pipe.
        UNROLL_BY(1) for (u32 read = 0; read < 4; read++) {
            UNROLL for (int group = 0; group < 4; group++) {
                u32 slice[SLICE], address = PEER(board, slot + group, addresses[group], 4 * group + read);
                load_words(slice, item_at(column, job, address), SLICE);
                UNROLL for (int k = 0; k < 8; k++) r[8 * group + k] ^= slice[k];
            }
        }
        UNROLL for (int k = 0; k < 32; k++) r[k] ^= four_keys[k % 8];
        run_program(r);
    }
}
