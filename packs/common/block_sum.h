// The sum of one SUM from each thread, in a fixed order. Only thread 0 gets it.

DEVICE SUM block_sum(SUM value, LOCAL SUM scratch[THREADS]) {
#if IS_CUDA_LIKE
    static_assert(THREADS % wave_threads() == 0, "a block must be whole waves");
    for (u32 step = wave_threads() / 2; step; step /= 2) value += wave_down(value, step);
    if (thread_id() % wave_threads() == 0) scratch[thread_id() / wave_threads()] = value;
    sync_block();
    if (thread_id() == 0)
        for (u32 wave = 1; wave < THREADS / wave_threads(); wave++) value += scratch[wave];
#else
    scratch[thread_id()] = value;
    sync_block();
    if (thread_id() < 16) {
        for (u32 other = 16; other < THREADS; other += 16) value += scratch[thread_id() + other];
        scratch[thread_id()] = value;
    }
    sync_block();
    if (thread_id() == 0)
        for (u32 other = 1; other < 16; other++) value += scratch[other];
#endif
    return value;
}
