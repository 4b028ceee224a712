// The dataset, from the cache. The grid covers the items exactly.

KERNEL_OF(THREADS, 1) build(GLOBAL const u32x4 *RESTRICT cache, GLOBAL u32x4 *RESTRICT dataset, Job job) {
    SHARED u32 boards[THREADS / LANES][ITEM_BOARD_WORDS + 1];
    u32 slice[SLICE];
    compute_item(slice, cache, &job, (u32)(global_id() / LANES), boards[thread_id() / LANES]);
    store_words(dataset + global_id() * (SLICE / 4), slice, SLICE);
}
