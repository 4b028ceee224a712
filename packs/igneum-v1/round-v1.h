// Version 1's arithmetic for one lane: its first state, and a round.

#define READS 64

DEVICE Block expand_seed(const Job *job, Digest seed, u32 lane) {
    const Digest iv = BLAKE3_IV;
    u32 text[15] = {0};
    Block m = {{0}};
    UNROLL for (int k = 0; k < 14; k++) text[k] = k < 6 ? job->lanes_tag[k] : seed.w[k - 6];
    UNROLL for (int k = 0; k < 14; k++) m.w[k] = straddle(text[k], text[k + 1], 3);
    return compress(iv, m, lane, 53, CHUNK_START | CHUNK_END | ROOT);
}

// base + x % 7, modulo 8.
DEVICE u32 add_remainder(u32 base, u32 x) {
#if IS_CUDA
    // Two instructions, neither on the integer pipe. The bytes of x, weighed by 1, 4, 2 and 1, sum to an s with the
    // same remainder, which modulo 8 is the whole part of 8 s / 7. A subnormal float's product is cut to just that.
    u32 sevenfold;
    f32 sum;
    asm("dp4a.u32.u32 %0, %1, 0x08102008, %2;" : "=r"(sevenfold) : "r"(x), "r"(7 * base));
    asm("mul.rz.f32 %0, %1, 0f3E124925;" : "=f"(sum) : "f"(bits_f32(sevenfold)));
    return f32_bits(sum);
#else
    // The first octal digit of the fraction of x / 7 is the remainder.
    return (mulhi32(x, 0x92492493u) + x * 0x24924924u + (base << 29)) >> 29;
#endif
}

DEVICE void stir(u32 *x, const u32 *slice, int which) {
    u32 *four = x + 4 * which, word = slice[which];
    u32 a = four[0] + word;
    u32 b = four[1] ^ a;
    u32 c = four[2] + b * 0x9E3779B1u;
    u32 d = ror32(four[3] ^ c, a);
    a ^= d >> (word & 31);
    b = rol32(b + d, 7);
    c ^= rol32(a, 17);
    four[0] = a, four[1] = b, four[2] = c, four[3] = d + b * c;
}

DEVICE u32 first_address(const u32 *x, LOCAL u32 *board) {
    POST(board, 2, x[0]);
    POST(board, 3, x[8]);
    POSTED();
    return PEER(board, 2, x[0], 0) ^ PEER(board, 3, x[8], 4);
}

// A round is cut in three. This part is all that the next address needs: word 1, which the permutation will make word 0.
DEVICE u32 begin_round(u32 *x, const u32 *slice, u32 turn, u32 near, LOCAL u32 *board) {
    stir(x, slice, 0);
    POST(board, 0, x[1]);
    POSTED();
    x[1] += PEER(board, 0, x[1], near);
    POST(board, 1, x[1]);
    POSTED();
    return PEER(board, 1, x[1], turn + 1);
}

// The other two are done while the next read is under way.
DEVICE void stir_rest(u32 *x, const u32 *slice) {
    u32 old[16];
    UNROLL for (int t = 1; t < 4; t++) stir(x, slice, t);
    UNROLL for (int k = 0; k < 16; k++) old[k] = x[k];
    UNROLL for (int k = 0; k < 16; k++) x[k] = old[(5 * k + 1) % 16];
}

DEVICE void exchange(u32 *x, u32 near, LOCAL u32 *board) {
    UNROLL for (int k = 1; k < 4; k++) POST(board, 1 + k, x[k]);
    POSTED();
    const u32 far = add_remainder(my_lane() + 1, x[1]);
    x[1] ^= PEER(board, 2, x[1], far);
    x[2] += rol32(PEER(board, 3, x[2], near), 11);
    x[3] ^= rol32(PEER(board, 4, x[3], far), 23);
}
