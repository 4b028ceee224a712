// The constants of a job, and a dataset item computed from the cache.

// Laid out by `Igneum.job`. A tag that is no whole number of words is padded in front.
typedef struct {
    Digest seed_chain, final_chain;  // after the first block of each message, which no nonce changes
    u32 final_carry;                 // ends in the one byte of the prefix that is left over
    Digest header, epoch_key, period_key;
    u32 lanes_tag[6], init_tag[5], mix_tag[5], item_tag[5];
    u32 item_mask, row_mask, item_bytes;
} Job;

#define ITEM_WORDS (ITEM_BYTES / 4)
#define SLICE (ITEM_WORDS / LANES)  // one lane's words of an item
#define PARENTS 256
#define FNV(a, b) ((a) * 0x01000193u ^ (b))

// The item's size comes with the job so that this is one multiply-add: a constant would become two shifts,
// on the pipe that the hash keeps busy.
DEVICE GLOBAL const u32x4 *item_at(GLOBAL const u32x4 *column, const Job *job, u32 address) {
    return (GLOBAL const u32x4 *)((GLOBAL const u8 *)column + (u64)(address & job->item_mask) * job->item_bytes);
}

// Two slots, then the message: 7 words, the item's own, and zeros to the end of the block.
#define ITEM_BOARD_WORDS (2 * LANES + ITEM_WORDS + 16)

DEVICE void compute_item(u32 *slice, GLOBAL const u32x4 *RESTRICT cache, const Job *job, u32 index, LOCAL u32 *board) {
    const u32 lane = my_lane();
    GLOBAL const u32x4 *column = cache + lane * (SLICE / 4);
    u32 mixed[SLICE], span[SLICE];
    load_words(mixed, column + (u64)(index & job->row_mask) * 8, SLICE);
    if (lane == 0) mixed[0] ^= index;
    for (u32 owner = 0; owner < PARENTS / SLICE; owner++) {
        UNROLL for (int word = 0; word < SLICE; word++) {
            POST(board, word % 2, mixed[word]);
            POSTED();
            u32 row = FNV(index ^ (owner * SLICE + word), PEER(board, word % 2, mixed[word], owner));
            load_words(span, column + (u64)(row & job->row_mask) * 8, SLICE);
            UNROLL for (int k = 0; k < SLICE; k++) mixed[k] = FNV(mixed[k], span[k]);
        }
    }

    LOCAL u32 *message = board + 2 * LANES;
    sync_lanes();
    UNROLL for (int k = 0; k < 5; k++) if (lane == 0) message[k] = job->item_tag[k];
    if (lane == 0) message[5] = 0, message[6] = big_endian(index), message[7 + ITEM_WORDS] = 0;
    UNROLL for (int k = 0; k < SLICE; k++) message[7 + lane * SLICE + k] = mixed[k];
    message[8 + ITEM_WORDS + lane] = 0;
    sync_lanes();

    // Each lane hashes the whole message, and asks for the output block that holds its own slice.
    Block out, m;
    out.part[0] = job->epoch_key;
    UNROLL_BY(1) for (u32 block = 0; block <= ITEM_WORDS / 16; block++) {
        bool last = block == ITEM_WORDS / 16;
        UNROLL for (int k = 0; k < 16; k++) m.w[k] = message[16 * block + k];
        u32 flags = KEYED | (block ? 0 : CHUNK_START) | (last ? CHUNK_END | ROOT : 0);
        out = compress(out.part[0], m, last ? lane * SLICE / 16 : 0, last ? 28 : 64, flags);
    }
    UNROLL for (int k = 0; k < 16; k++) {
        slice[k % SLICE] = k < SLICE || k / SLICE == lane % (16 / SLICE) ? out.w[k] : slice[k % SLICE];
    }
}
