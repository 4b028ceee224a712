// Each thread's checksum of its share of the words, which changes with any one of them.
// The first launch stores it, and later ones compare. counts: the checksums that differed, and the launches.
KERNEL compare(GLOBAL const u32x4 *words, u32 count, GLOBAL u32 *sums, u32 first, GLOBAL u32 *counts) {
    u32 sum = 0;
    for (u64 i = global_id(); i < count; i += grid_threads()) {
        u32x4 word = words[i];
        sum = (((sum * 0x9E3779B1u + word.x) * 0x85EBCA6Bu + word.y) * 0xC2B2AE35u + word.z) * 0x27D4EB2Fu + word.w;
    }
    if (first) sums[global_id()] = sum;
    else if (sums[global_id()] != sum && counts[0] < 0x80000000u) atomic_add32(&counts[0], 1u);
    if (!first && global_id() == 0) counts[1]++;
}
