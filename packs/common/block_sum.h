// The sum of one SUM from each thread, in a fixed order. Only thread 0 gets it.

DEVICE SUM block_sum(SUM value, LOCAL SUM *scratch) {
#if IS_CUDA
    for (u32 step = 16; step; step /= 2) value += __shfl_down_sync(~0u, value, step);
    if (thread_id() % 32 == 0) scratch[thread_id() / 32] = value;
    sync_block();
    if (thread_id() == 0)
        for (u32 warp = 1; warp < THREADS / 32; warp++) value += scratch[warp];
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
