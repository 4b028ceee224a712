// What a search leaves: every nonce's lead, which is its hash's first four bytes as a big-endian number, and the whole
// hash of each share. Writing all the hashes would cost a memory-bound search over 1% of its rate.

#define OUTPUT_PARAMETERS GLOBAL u32 *RESTRICT leads, GLOBAL u32x4 *RESTRICT hashes, u32 limit

DEVICE void report(OUTPUT_PARAMETERS, u32 index, const u32 *hash) {
    const u32 lead = big_endian(hash[0]);
    leads[index] = lead;
    if (lead <= limit) store_words(hashes + 2 * (u64)index, hash, 8);
}
