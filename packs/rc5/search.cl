// RC5-32/12/9 key search. A thread takes the 256 keys that share their first eight bytes, PIPES at a time.

#define TABLE_WORDS 26
#define LAST_STEP (3 * TABLE_WORDS - 2)  // of the key schedule: the ciphertext's first word needs no later one
#define MAGIC(i) (0xb7e15163u + (i) * 0x9e3779b9u)

// Since Volta, NVIDIA's registers lie in two banks, even and odd, and an instruction with two operands in one bank
// loses a clock. The compiler leaves many such pairs in this cipher, so with PINNED we choose the banks. A result
// written under a predicate (always true: `one` is 1) must stay in the register that it replaces, its home, and
// homes that were loaded as a pair lie one in each bank. A home only steers the compiler; nothing reads its old value.
#if PINNED
#define OPERATION(name, value, ptx)                                       \
    DEVICE u32 name(u32 *home, u32 one, u32 a, u32 b) {                   \
        asm("{ .reg .pred p; setp.ne.u32 p, %1, 0; @p " ptx "; }"         \
            : "+r"(*home) : "r"(one), "r"(a), "r"(b));                    \
        return *home;                                                     \
    }
// Neighbouring keys take opposite halves of each pair.
#define HOME(pair, bank) ((k + (bank)) & 1 ? &homes[k / 2][pair].y : &homes[k / 2][pair].x)
#define ANY_IN_WARP(x) __any_sync(~0u, x)
#else
#define OPERATION(name, value, ptx) DEVICE u32 name(u32 *home, u32 one, u32 a, u32 b) { return value; }
#define HOME(pair, bank) 0
#define ANY_IN_WARP(x) (x)
#endif
OPERATION(add, a + b, "add.u32 %0, %2, %3")
OPERATION(flip, a ^ b, "xor.b32 %0, %2, %3")
OPERATION(turn, rol32(a, b), "shf.l.wrap.b32 %0, %2, %2, %3")

#define SETS ((PIPES + 1) / 2)
#define PAIRS (TABLE_WORDS + 5)
#define ENTRY(i) HOME(i, 0)
#define AMOUNT HOME(TABLE_WORDS, 0)
#define WORD(j) HOME(TABLE_WORDS + 1 + (j), 1)
#define SPARE HOME(TABLE_WORDS + 4, 1)
#define TEXT(i) HOME(i, i)  // the last pass is done with entries 0 and 1 by then

// Rotations, exclusive ors and three-way sums need the integer pipe, which takes an instruction every other clock.
// Two-way sums can go to the multiply pipe, so as many three-way sums are split in two as level the pipes: a third
// of them, and two thirds in the last pass, which also encrypts.
#define SPLIT(step) ((step) < 2 * TABLE_WORDS ? (step) % 3 == 1 : (step) % 3 != 1)

// The key schedule as far as it goes without the ninth byte.
typedef struct {
    u32 table[3], key[2], amount;
} Head;

DEVICE u32 swap_bytes(u32 x) { return (rol32(x, 8) & 0x00ff00ffu) | (ror32(x, 8) & 0xff00ff00u); }

DEVICE Head start_schedule(u64 prefix) {
    Head head = {{0, 0, 0}, {swap_bytes((u32)(prefix >> 32)), swap_bytes((u32)prefix)}, 0};
    u32 a = 0, b = 0;
#pragma unroll
    for (int i = 0; i < 3; i++) {
        a = head.table[i] = rol32(MAGIC(i) + a + b, 3);
        head.amount = a + b;
        if (i < 2) b = head.key[i] = rol32(head.key[i] + head.amount, head.amount);
    }
    return head;
}

// The ciphertext's first word for PIPES keys, whose ninth bytes count up from `last`.
DEVICE void encrypt(Head head, u32 last, u32 plain0, u32 plain1, u32 one, u32x2 homes[SETS][PAIRS], u32 *words) {
    u32 table[PIPES][TABLE_WORDS], key[PIPES][3], text[PIPES][2];
#pragma unroll
    for (int k = 0; k < PIPES; k++) {
        table[k][0] = head.table[0], table[k][1] = head.table[1], table[k][2] = head.table[2];
        key[k][0] = head.key[0], key[k][1] = head.key[1];
        key[k][2] = turn(WORD(2), one, last + k + head.amount, head.amount);
    }
#pragma unroll
    for (int step = 3; step <= LAST_STEP; step++) {
        const int i = step % TABLE_WORDS, j = step % 3;
#pragma unroll
        for (int k = 0; k < PIPES; k++) {
            const u32 before = table[k][(step - 1) % TABLE_WORDS], b = key[k][(step - 1) % 3];
            const u32 entry = step < TABLE_WORDS ? MAGIC(i) : table[k][i];
            const u32 sum = !SPLIT(step)         ? before + entry + b
                            : step < TABLE_WORDS ? add(SPARE, one, before, b) + entry
                                                 : add(SPARE, one, entry, b) + before;
            // The last results need no home, and without one the compiler joins a rotation and a sum.
            const u32 a = table[k][i] = step == LAST_STEP ? rol32(sum, 3) : turn(ENTRY(i), one, sum, 3);
            if (step < LAST_STEP) {
                const u32 amount = add(AMOUNT, one, a, b);
                key[k][j] = turn(WORD(j), one, add(WORD(j), one, key[k][j], amount), amount);
            }
            if (step < 2 * TABLE_WORDS) continue;
            if (i < 2) {
                text[k][i] = a + (i ? plain1 : plain0);
                continue;
            }
            const u32 turned = turn(SPARE, one, flip(TEXT(i & 1), one, text[k][0], text[k][1]), text[k][~i & 1]);
            words[k] = text[k][i & 1] = step == LAST_STEP ? a + turned : add(TEXT(i & 1), one, a, turned);
        }
    }
}

// Keys are numbered from prefix << 8, and this launch starts at number skipped << 8. A hit is a key numbered from
// `begin` up to `end` whose first word equals cipher0 in the bits of `mask`. It is stored as (number, word).
KERNEL_OF(THREADS, 1)
search(u64 prefix, u64 skipped, u64 begin, u64 end, u32 plain0, u32 plain1, u32 cipher0, u32 mask, u32 one,
       GLOBAL u32 *count, GLOBAL u64 *hits) {
    const u64 group = skipped + global_id();
    if (group << 8 >= end) return;
    const Head head = start_schedule(prefix + group);
    const u32 wanted = cipher0 & mask;
#pragma unroll 1
    for (u32 last = 0; last < 256;) {
        // Loaded again after each hit, which leaves their registers free for storing it.
        u32x2 homes[SETS][PAIRS];
#if PINNED
#pragma unroll
        for (int n = 0; n < SETS * PAIRS; n++) homes[n / PAIRS][n % PAIRS] = ((u32x2 *)hits)[n];
#endif
        u32 words[PIPES];
        bool any;
#pragma unroll 1
        do {
            encrypt(head, last, plain0, plain1, one, homes, words);
            last += PIPES;
            any = false;
#pragma unroll
            for (int k = 0; k < PIPES; k++) any |= (words[k] & mask) == wanted;
            any = ANY_IN_WARP(any);
        } while (!any && last < 256);
        if (!any) break;
#pragma unroll
        for (int k = 0; k < PIPES; k++) {
            const u64 number = (group << 8) + (last - PIPES + k);
            if ((words[k] & mask) != wanted || number < begin || number >= end) continue;
            const u32 slot = atomic_add32(count, 1u);
            if (slot < MAX_HITS) {
                hits[2 * slot] = number;
                hits[2 * slot + 1] = words[k];
            }
        }
    }
}
