// One pass over a batch's leads. `found` gets a checksum of them all, the number of shares, and the shares' indices.

KERNEL audit(GLOBAL const u32 *RESTRICT leads, GLOBAL u32 *found, u32 count, u32 limit, u32 room) {
    u32 sum = 0;
    for (u32 index = (u32)global_id(); index < count; index += (u32)grid_threads()) {
        const u32 lead = leads[index];
        sum += rol32((lead ^ index) * 0x9E3779B1u, 15) * 0x85EBCA6Bu;
        if (lead <= limit) {
            u32 place = atomic_add32(found + 1, 1u);
            if (place < room) found[2 + place] = index;
        }
    }
    atomic_add32(found, sum);
}
