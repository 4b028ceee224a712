KERNEL square(GLOBAL u32 *out, u32 count, u32 flip) {
    u32 i = (u32)global_id();
    if (i < count) out[i] = rol32(i * i, 5) ^ (i == count - 1 ? flip : 0u);
}
