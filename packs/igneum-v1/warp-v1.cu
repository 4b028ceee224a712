// Version 1 in CUDA with one warp to a block, which takes 32 nonces from end to end and waits for no other warp.
//
// For BLAKE3 a thread has one nonce, and for the walk one lane of eight nonces. Their states fill its registers, so
// items land in shared memory. A Hopper multiprocessor holds 12 such warps: 384 nonces, where search.cl has 256.

// A row is the mix's message behind one byte of padding, in quads of words: the tag's last, the seed's two, and the
// state's 32. They lie column by column, so that neither eight lanes nor eight rows meet in a bank.
#define MIX_BLOCKS 9
#define ROW_QUADS 35
#define QUAD(number) ((number) % 4 * MIX_BLOCKS + (number) / 4)
#define STATE_QUAD(lane, k) (QUAD(3 + (k)) + (lane))
// During the walk, where a group's row n takes its item: a whole line, past the seed.
#define LANDING(n) (((n) * ROW_QUADS + QUAD(2) + LANES) / LANES * LANES)
#define NO_BOARD nullptr  // lanes shuffle

// A thread reads only what it fetched itself. Fetches are closed in batches, and `landed` leaves the newest pending.
// Only this spelling of the address compiles to a single multiply-add.
DEVICE void fetch(u32x4 *to, u32 quad, GLOBAL const u32x4 *column, const Job *job, u32 address, bool wanted) {
    asm volatile("{ .reg .pred p; .reg .u32 to, low, high; .reg .u64 from;"
                 "setp.ne.u32 p, %5, 0; add.u32 to, %0, %1; mov.b64 {low, high}, %2;"
                 "mad.lo.cc.u32 low, %3, %4, low; madc.hi.u32 high, %3, %4, high; mov.b64 from, {low, high};"
                 "@p cp.async.cg.shared.global [to], [from], 16; }"
                 ::"r"((u32)__cvta_generic_to_shared(to)), "r"(16 * quad), "l"(column),
                 "r"(address & job->item_mask), "r"(job->item_bytes), "r"((u32)wanted) : "memory");
}
#define close_batch() asm volatile("cp.async.commit_group;" ::: "memory")
#define landed(pending) asm volatile("cp.async.wait_group %0;" ::"n"(pending) : "memory")
// The assembler moves nothing across a profiler's mark. Without one it puts off all the stirring that no address
// needs until the round's end, and runs out of registers.
#define keep_order() asm volatile("pmevent 0;")

DEVICE void get(u32 *to, u32x4 quad) { to[0] = quad.x, to[1] = quad.y, to[2] = quad.z, to[3] = quad.w; }
DEVICE u32x4 quad_of(const u32 *from) { return make_u32x4(from[0], from[1], from[2], from[3]); }

DEVICE void start(u32x4 *row, const Job *job, u64 nonce) {
    const Digest seed = hash_nonce(job, nonce);
    row[QUAD(0)] = quad_of(job->mix_tag + 1), row[QUAD(1)] = quad_of(seed.w), row[QUAD(2)] = quad_of(seed.w + 4);
    UNROLL_BY(1) for (u32 lane = 0; lane < LANES; lane++) {
        const Block state = expand_seed(job, seed, lane);
        UNROLL for (int k = 0; k < 4; k++) row[STATE_QUAD(lane, k)] = quad_of(state.w + 4 * k);
    }
}

// One round of all eight nonces, TOGETHER at once while the others' items travel. It begins with the last round's
// exchange, whose exclusive ors then join its own. A lane's near peer differs by `bit`, and did by `last_bit`.
DEVICE void take_turn(u32 x[LANES][16], u32x4 *ours, GLOBAL const u32x4 *column, const Job *job,
                      u32 turn, u32 last_bit, u32 bit) {
#define EACH_NONCE UNROLL for (int k = 0, n = first; k < TOGETHER; k++, n++)
    UNROLL for (int first = 0; first < LANES; first += TOGETHER) {
        u32 slices[TOGETHER][SLICE], addresses[TOGETHER];
        EACH_NONCE if (turn) exchange(x[n], my_lane() ^ last_bit, NO_BOARD);
        landed(LANES / TOGETHER - 1);
        EACH_NONCE get(slices[k], ours[LANDING(n)]);
        EACH_NONCE addresses[k] = begin_round(x[n], slices[k], turn, my_lane() ^ bit, NO_BOARD);
        EACH_NONCE fetch(ours, LANDING(n), column, job, addresses[k], turn < READS - 1);
        close_batch();
        EACH_NONCE stir_rest(x[n], slices[k]);
        keep_order();
    }
}

// `rows` are the eight of this thread's group.
DEVICE void walk(u32x4 *rows, GLOBAL const u32x4 *RESTRICT table, const Job *job) {
    GLOBAL const u32x4 *column = table + my_lane();
    u32x4 *ours = rows + my_lane();
    u32 x[LANES][16], bit = 1;
    UNROLL for (int n = 0; n < LANES; n++) {
        UNROLL for (int k = 0; k < 4; k++) get(x[n] + 4 * k, ours[n * ROW_QUADS + STATE_QUAD(0, k)]);
    }
    sync_lanes();
    UNROLL for (int n = 0; n < LANES; n++) {
        fetch(ours, LANDING(n), column, job, first_address(x[n], NO_BOARD), true);
        if ((n + 1) % TOGETHER == 0) close_batch();
    }
    take_turn(x, ours, column, job, 0, 0, bit);
    UNROLL_BY(1) for (u32 turn = 1; turn < READS; turn++) {
        const u32 last_bit = bit;
        bit = bit == 4 ? 1 : 2 * bit;
        take_turn(x, ours, column, job, turn, last_bit, bit);
    }
    sync_lanes();
    UNROLL for (int n = 0; n < LANES; n++) {
        exchange(x[n], my_lane() ^ bit, NO_BOARD);
        UNROLL for (int k = 0; k < 4; k++) ours[n * ROW_QUADS + STATE_QUAD(0, k)] = quad_of(x[n] + 4 * k);
    }
}

DEVICE Digest finish(const u32x4 *row, const Job *job) {
    const Digest iv = BLAKE3_IV;
    Block text, m;
    u32 words[17];
    text.part[1] = iv, words[16] = job->mix_tag[0];
    UNROLL_BY(1) for (u32 block = 0; block < MIX_BLOCKS; block++) {
        const bool last = block == MIX_BLOCKS - 1;
        words[0] = words[16];
        UNROLL for (int k = 0; k < 4; k++) {
            get(words + 1 + 4 * k, last && k == 3 ? make_u32x4(0, 0, 0, 0) : row[QUAD(k) + block]);
        }
        UNROLL for (int k = 0; k < 16; k++) m.w[k] = straddle(words[k], words[k + 1], 1);
        const u32 flags = last ? CHUNK_END | ROOT : block ? 0 : CHUNK_START;
        text.part[1] = next_chain(text.part[1], m, last ? 51 : 64, flags);
    }
    get(text.w, row[QUAD(1)]), get(text.w + 4, row[QUAD(2)]);
    return hash_mix(job, text);
}

KERNEL_OF(THREADS, RESIDENT)
search(GLOBAL const u32x4 *RESTRICT table, Job job, u64 first, u32 count, OUTPUT_PARAMETERS) {
    SHARED u32x4 rows[THREADS * ROW_QUADS] __attribute__((aligned(128)));
    const u32 index = block_id() * THREADS + thread_id(), leader = thread_id() - my_lane();
    start(rows + thread_id() * ROW_QUADS, &job, first + index);
    sync_lanes();
    walk(rows + leader * ROW_QUADS, table, &job);
    sync_lanes();
    if (index < count) {
        Digest hash = finish(rows + thread_id() * ROW_QUADS, &job);
        report(leads, hashes, limit, index, hash.w);
    }
}
