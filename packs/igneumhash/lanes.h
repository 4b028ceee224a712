// Moving words: between the lanes, which are eight neighbouring threads on one item or nonce, and to and from memory.

#define PRAGMA(text) _Pragma(#text)
#define UNROLL_BY(factor) PRAGMA(unroll factor)
#define UNROLL PRAGMA(unroll)

#define LANES 8
#define my_lane() (thread_id() % LANES)

// Every lane POSTs a value to a slot of its group's board; after POSTED, PEER gives any lane's value.
// A slot may be reused only after the next POSTED. NVIDIA cards shuffle, and never touch the board.
#if IS_NVIDIA
DEVICE u32 shuffle(u32 value, u32 lane) {
    u32 theirs;
    // 0x181f cuts the warp into groups of 8, and takes `lane` modulo 8.
    asm volatile("shfl.sync.idx.b32 %0, %1, %2, 0x181f, 0xffffffff;" : "=r"(theirs) : "r"(value), "r"(lane));
    return theirs;
}
#define sync_lanes() asm volatile("bar.warp.sync 0xffffffff;" ::: "memory")
#define POST(board, slot, value) ((void)(board), (void)(slot))
#define POSTED()
#define PEER(board, slot, value, lane) shuffle(value, lane)
#else
#if IS_OPENCL
#define sync_lanes() barrier(CLK_LOCAL_MEM_FENCE)
#else
#define sync_lanes() sync_block()
#endif
#define POST(board, slot, value) (board)[(slot) * LANES + my_lane()] = (value)
#define POSTED() sync_lanes()
#define PEER(board, slot, value, lane) (board)[(slot) * LANES + (lane) % LANES]
#endif

DEVICE u32 big_endian(u32 x) { return (rol32(x, 8) & 0x00FF00FF) | (ror32(x, 8) & 0xFF00FF00); }

// `count` is a multiple of 4.
DEVICE void load_words(u32 *to, GLOBAL const u32x4 *RESTRICT from, int count) {
    UNROLL for (int k = 0; k < count; k += 4) {
        u32x4 loaded = from[k / 4];
        to[k] = loaded.x, to[k + 1] = loaded.y, to[k + 2] = loaded.z, to[k + 3] = loaded.w;
    }
}

DEVICE void store_words(GLOBAL u32x4 *to, const u32 *from, int count) {
    UNROLL for (int k = 0; k < count; k += 4) to[k / 4] = make_u32x4(from[k], from[k + 1], from[k + 2], from[k + 3]);
}
