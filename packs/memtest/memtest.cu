// Each 16 bytes get a value that follows from their place, so two addresses that reach one cell are caught too.

DEVICE u32x4 pattern(u64 place, u32 keep, u32 flip) {
    u64 bits = (u64)noise(place, 0, 64);
    u32 low = (u32)bits, high = (u32)(bits >> 32);
    return make_u32x4((low & keep) ^ flip, (high & keep) ^ flip, (~high & keep) ^ flip, (rol32(low, 13) & keep) ^ flip);
}

KERNEL write_pattern(GLOBAL u32x4 *memory, u32 count, u64 first, u32 keep, u32 flip) {
    for (u64 i = global_id(); i < count; i += grid_threads()) memory[i] = pattern(first + i, keep, flip);
}

// faults: the count of wrong words, and the highest MiB that holds one.
KERNEL read_pattern(GLOBAL const u32x4 *memory, u32 count, u64 first, u32 keep, u32 flip, u32 mib, GLOBAL u32 *faults) {
    for (u64 i = global_id(); i < count; i += grid_threads()) {
        u32x4 got = memory[i], wanted = pattern(first + i, keep, flip);
        u32 wrong = (got.x != wanted.x) + (got.y != wanted.y) + (got.z != wanted.z) + (got.w != wanted.w);
        if (wrong) {
            if (faults[0] < 0x80000000u) atomic_add32(&faults[0], wrong);  // it must not wrap round to 0
            atomic_max32(&faults[1], mib + (u32)(i >> 16));
        }
    }
}
