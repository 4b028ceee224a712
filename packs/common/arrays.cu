// Inputs and expected results, made on the device. Nothing here is timed, so it is all as plain as can be.
// A block covers SPAN elements.

#define EACH(i, count) \
    for (u64 i = (u64)block_id() * SPAN + thread_id(); i < (count) && i < (u64)(block_id() + 1) * SPAN; i += THREADS)

// The mix is exact in the element's type, so it is also what a right kernel computes from two other mixes.
KERNEL_OF(THREADS, 1) fill(GLOBAL void *out, u64 count, u32 float_bytes, u32 bits, i32 first, i32 second, f32 scale) {
    EACH(i, count) {
        const i64 mix = first * noise(i, 0, bits) + second * noise(i, 1, bits);
        if (float_bytes == 0) ((GLOBAL i32 *)out)[i] = (i32)mix;
        if (float_bytes == 4) ((GLOBAL f32 *)out)[i] = (f32)mix * scale;
#if HAS_F64
        if (float_bytes == 8) ((GLOBAL f64 *)out)[i] = (f64)mix * scale;
#endif
    }
}

#define CHECKSUM 0
#define NOISE_SUM 1
#define NOISE_DOT 2
#define WRONG_STEPS 3

// Adds up one of four terms, modulo 2^64, to a part for each block.
KERNEL_OF(THREADS, 1) add_up(GLOBAL u64 *parts, const GLOBAL u32 *words, u64 count, u32 term, u32 bits) {
    SHARED u64 sums[THREADS];
    u64 sum = 0;
    EACH(i, count) {
        // An odd weight: any one wrong word changes the checksum.
        if (term == CHECKSUM) sum += words[i] * (u64)(noise(i, 0, 64) | 1);
        if (term == NOISE_SUM) sum += noise(i, 0, bits);
        if (term == NOISE_DOT) sum += noise(i, 0, bits) * noise(i, 1, bits);
        if (term == WRONG_STEPS) sum += words[i] - (i ? words[i - 1] : 0) != (u32)noise(i, 0, bits);
    }
    sums[thread_id()] = sum;
    sync_block();
    if (thread_id() == 0) {
        for (u32 other = 1; other < THREADS; other++) sum += sums[other];
        parts[block_id()] = sum;
    }
}
