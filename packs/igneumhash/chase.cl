// The ceiling: a hash's dependent random reads with none of its arithmetic. Each thread follows CHAINS chains.

#define WIDTH (ITEM_BYTES == 4 ? 1 : LANES)  // threads that share a read

// Adds this thread's part of an item to `sum`, and returns the item's first word.
DEVICE u32 visit(GLOBAL const u32 *RESTRICT table, u32 index, u32 *sum) {
#if ITEM_BYTES == 4
    u32 word = table[index];
    *sum += word;
    return word;
#else
    GLOBAL const u32x4 *item = (GLOBAL const u32x4 *)table + (u64)index * (ITEM_BYTES / 16);
    u32 part[ITEM_BYTES / 32];
    load_words(part, item + my_lane() * (ITEM_BYTES / 128), ITEM_BYTES / 32);
    UNROLL for (int k = 0; k < ITEM_BYTES / 32; k++) *sum += part[k];
#if IS_NVIDIA
    return shuffle(part[0], 0);
#else
    return item->x;
#endif
#endif
}

KERNEL_OF(THREADS, 1) chase(GLOBAL const u32 *RESTRICT table, GLOBAL u32 *RESTRICT sums, u32 mask, u32 salt) {
    const u32 group = (u32)(global_id() / WIDTH);
    u32 x[CHAINS], sum = 0;
    UNROLL for (int n = 0; n < CHAINS; n++) x[n] = salt;
    UNROLL_BY(1) for (u32 read = 0; read < THREAD_READS / CHAINS; read++) {
        UNROLL for (int n = 0; n < CHAINS; n++) {
            // Each chain adds its own number, so two that meet part again and neither finds the other's reads cached.
            x[n] = (x[n] + group * CHAINS + n) * 0x9E3779B1u;
            x[n] ^= x[n] >> 15;
            x[n] ^= visit(table, x[n] & mask, &sum);
        }
    }
    sums[global_id()] = sum;
}
