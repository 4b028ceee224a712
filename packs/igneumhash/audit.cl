// One pass over a batch of hashes: a checksum of them all, and the index of each whose first four bytes,
// read as a big-endian number, are below `bound`. `found` holds the checksum, the count, then the indices.

KERNEL audit(GLOBAL const u32x4 *RESTRICT hashes, GLOBAL u32 *found, u32 count, u64 bound, u32 room) {
    u32 sum = 0;
    for (u32 index = (u32)global_id(); index < count; index += (u32)grid_threads()) {
        u32x4 low = hashes[2 * (u64)index], high = hashes[2 * (u64)index + 1];
        u32 word[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}, folded = index;
        for (int k = 0; k < 8; k++) folded = rol32((folded ^ word[k]) * 0x9E3779B1u, 15);
        sum += folded;
        if (((rol32(low.x, 8) & 0x00FF00FF) | (ror32(low.x, 8) & 0xFF00FF00)) < bound) {
            u32 place = atomic_add32(found + 1, 1u);
            if (place < room) found[2 + place] = index;
        }
    }
    atomic_add32(found, sum);
}
