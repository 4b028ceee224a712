// The hourly hash: one thread a nonce, 128 dependent loads of 4 bytes. The hour's `run_pass` follows this file.

typedef struct {
    u32 header[8];
    u32 mask;
} Job;

#define LOAD(from, to) r[to] += dataset[r[from] & mask]

DEVICE void run_pass(u32 *r, GLOBAL const u32 *RESTRICT dataset, u32 mask);

DEVICE void diffuse(u32 *r) {
    UNROLL for (int step = 0; step < 16; step++) r[step % 8] = scramble(r[step % 8] + r[(step + 7) % 8] + 0x9E3779B1u);
}

KERNEL_OF(THREADS, 1)
search(GLOBAL const u32 *RESTRICT dataset, Job job, u64 first, u32 count, OUTPUT_PARAMETERS) {
    const u64 index = global_id(), nonce = first + index;
    if (index >= count) return;
    u32 r[8];
    UNROLL for (int k = 0; k < 8; k++) r[k] = job.header[k];
    r[0] ^= (u32)nonce, r[1] ^= (u32)(nonce >> 32);
    diffuse(r);
    UNROLL_BY(1) for (int pass = 0; pass < 8; pass++) run_pass(r, dataset, job.mask);
    diffuse(r);
    report(leads, hashes, limit, (u32)index, r);
}
