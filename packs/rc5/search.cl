// RC5-32/12/9 key search. A thread takes the 256 keys that share their first eight bytes, PIPES at a time.

#define ROUNDS 12
#define TABLE_WORDS (2 * ROUNDS + 2)
#define MAGIC_P 0xb7e15163u
#define MAGIC_Q 0x9e3779b9u

// NVIDIA's integer and multiply pipes each take an instruction every other clock. Rotations, exclusive ors and
// three-way sums need the first, which leaves the second a third idle. A product with `one`, whose value the
// compiler cannot see, moves a sum to the second pipe.
#if BALANCED
#define ADD(a, b) ((a) * one + (b))
// Two sums in place of a three-way one cost an instruction, so only as many are split as level the pipes.
#ifndef SPLIT
#define SPLIT(step) ((step) < 2 * TABLE_WORDS ? (step) % 3 == 0 : (step) % 3 != 0)
#endif
#else
#define ADD(a, b) ((a) + (b))
#define SPLIT(step) 0
#endif

// The first word of the ciphertext. Its round needs no more of the key schedule than entry 24 of the last pass.
DEVICE u32 encrypt(u32 key0, u32 key1, u32 key2, u32 plain0, u32 plain1, u32 one) {
    u32 table[TABLE_WORDS], key[3] = {key0, key1, key2}, text[2] = {plain0, plain1};
    u32 a = 0, b = 0;
#pragma unroll
    for (int step = 0; step < 3 * TABLE_WORDS - 1; step++) {
        const int i = step % TABLE_WORDS, j = step % 3;
        const u32 entry = step < TABLE_WORDS ? MAGIC_P + i * MAGIC_Q : table[i];
        // Up to step 3, entry + a is the same for all of a thread's keys.
        const u32 sum = step <= 3 || SPLIT(step) ? ADD(ADD(a, entry), b) : entry + a + b;
        a = table[i] = rol32(sum, 3);
        const u32 turn = ADD(a, b);
        b = key[j] = rol32(ADD(turn, key[j]), turn);
        if (step >= 2 * TABLE_WORDS) {
            const u32 mine = text[i & 1], other = text[~i & 1];
            text[i & 1] = ADD(a, i < 2 ? mine : rol32(mine ^ other, other));
        }
    }
    return text[0];
}

DEVICE u32 swap_bytes(u32 x) { return (rol32(x, 8) & 0x00ff00ffu) | (ror32(x, 8) & 0xff00ff00u); }

// Keys are numbered from prefix << 8, and this launch starts at number skipped << 8. A hit is a key numbered from
// `begin` up to `end` whose first word equals cipher0 in the bits of `mask`. It is stored as (number, word).
KERNEL search(u64 prefix, u64 skipped, u64 begin, u64 end, u32 plain0, u32 plain1, u32 cipher0, u32 mask, u32 one,
              GLOBAL u32 *count, GLOBAL u64 *hits) {
    const u64 group = skipped + global_id();
    if (group << 8 >= end) return;
    const u32 key0 = swap_bytes((u32)((prefix + group) >> 32)), key1 = swap_bytes((u32)(prefix + group));
#pragma unroll 1
    for (u32 last = 0; last < 256; last += PIPES) {
        u32 words[PIPES];
        bool any = false;
#pragma unroll
        for (u32 k = 0; k < PIPES; k++) {
            words[k] = encrypt(key0, key1, last + k, plain0, plain1, one);
            any |= ((words[k] ^ cipher0) & mask) == 0;
        }
        if (!any) continue;
#pragma unroll
        for (u32 k = 0; k < PIPES; k++) {
            const u64 number = (group << 8) + last + k;
            if (((words[k] ^ cipher0) & mask) != 0 || number < begin || number >= end) continue;
            const u32 slot = atomic_add32(count, 1u);
            if (slot < MAX_HITS) {
                hits[2 * slot] = number;
                hits[2 * slot + 1] = words[k];
            }
        }
    }
}
