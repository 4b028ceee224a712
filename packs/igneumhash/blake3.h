// BLAKE3's compression function. COMPACT keeps one rolled copy of it, which is slower and far quicker to compile.

#define CHUNK_START 1u
#define CHUNK_END 2u
#define PARENT 4u
#define ROOT 8u
#define KEYED 16u

// Passed by value, so that they stay in registers even across a real call.
typedef struct {
    u32 w[8];
} Digest;

typedef union {
    u32 w[16];
    Digest part[2];
} Block;

#define BLAKE3_IV {{0x6A09E667, 0xBB67AE85, 0x3C6EF372, 0xA54FF53A, 0x510E527F, 0x9B05688C, 0x1F83D9AB, 0x5BE0CD19}}

// On NVIDIA cards a three-way sum takes the integer pipe, which exclusive ors and rotations keep full. With SPLIT_SUMS
// it goes to the multiply pipe, as two instructions. The compiler cannot know that the factor is 1.
#if SPLIT_SUMS
CONSTANT u32 unknown_one = 1;
#define SUM(a, b, x) ((b) * unknown_one + ((a) + (x)))
#else
#define SUM(a, b, x) ((a) + ((b) + (x)))
#endif

// A permutation of bytes reads its register once, and a funnel shift twice.
#if IS_CUDA
#define ror_bytes(x, count) __byte_perm(x, 0, 0x32103210 >> 4 * (count) & 0xFFFF)
#else
#define ror_bytes(x, count) ror32(x, 8 * (count))
#endif

#define QUARTER(a, b, c, d, x, y)                                   \
    v[a] = SUM(v[a], v[b], x), v[d] = ror_bytes(v[d] ^ v[a], 2);    \
    v[c] += v[d], v[b] = ror32(v[b] ^ v[c], 12);                    \
    v[a] = SUM(v[a], v[b], y), v[d] = ror_bytes(v[d] ^ v[a], 1);    \
    v[c] += v[d], v[b] = ror32(v[b] ^ v[c], 7)

// The first part of the output is the next chaining value.
#if !COMPACT
DEVICE
#elif IS_CUDA_LIKE
static __device__ __noinline__
#else
static __attribute__((noinline))
#endif
Block compress(Digest chain, Block message, u32 counter, u32 length, u32 flags) {
    const Digest iv = BLAKE3_IV;
    Block out;
    u32 *v = out.w, *m = message.w;
    out.part[0] = chain, out.part[1] = iv;
    v[12] = counter, v[13] = 0, v[14] = length, v[15] = flags;
    UNROLL_BY((COMPACT ? 1 : 7)) for (int turn = 0; turn < 7; turn++) {
        QUARTER(0, 4, 8, 12, m[0], m[1]);
        QUARTER(1, 5, 9, 13, m[2], m[3]);
        QUARTER(2, 6, 10, 14, m[4], m[5]);
        QUARTER(3, 7, 11, 15, m[6], m[7]);
        QUARTER(0, 5, 10, 15, m[8], m[9]);
        QUARTER(1, 6, 11, 12, m[10], m[11]);
        QUARTER(2, 7, 8, 13, m[12], m[13]);
        QUARTER(3, 4, 9, 14, m[14], m[15]);
        // The message permutation is two cycles of 8.
        u32 m0 = m[0], m1 = m[1];
        m[0] = m[2], m[2] = m[3], m[3] = m[10], m[10] = m[12], m[12] = m[9], m[9] = m[11], m[11] = m[5], m[5] = m0;
        m[1] = m[6], m[6] = m[4], m[4] = m[7], m[7] = m[13], m[13] = m[14], m[14] = m[15], m[15] = m[8], m[8] = m1;
    }
    UNROLL for (int k = 0; k < 8; k++) v[k] ^= v[k + 8], v[k + 8] ^= chain.w[k];
    return out;
}

// The chaining value after one more block of a message's first chunk. With CALL_CHAIN all callers share one copy:
// warps that are each at another place in a kernel of four copies starve for instructions.
#if CALL_CHAIN
static __device__ __noinline__
#else
DEVICE
#endif
Digest next_chain(Digest chain, Block message, u32 length, u32 flags) {
    return compress(chain, message, 0, length, flags).part[0];
}

// The word that begins `bytes` (1 to 3) into `low`: the tags leave most messages unaligned.
DEVICE u32 straddle(u32 low, u32 high, u32 bytes) { return low >> 8 * bytes | high << (32 - 8 * bytes); }
