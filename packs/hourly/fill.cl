// The closed-form dataset, 4 words a thread. The grid covers it exactly.

KERNEL build(GLOBAL u32x4 *dataset, u32 first_key, u32 second_key) {
    u32 four[4], first = 4 * (u32)global_id();
    UNROLL for (u32 k = 0; k < 4; k++) four[k] = scramble(scramble((first + k) ^ first_key) + second_key);
    store_words(dataset + global_id(), four, 4);
}
