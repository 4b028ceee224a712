// The few things that are spelt differently where the hardware has a better way.

#define UNROLLED(i, from, to) _Pragma("unroll") for (int i = (from); i < (to); i++)

#if IS_CUDA
#define high_half(x) ((u32)__double2hiint(x))
#define low_half(x) ((u32)__double2loint(x))
#define join_f64(high, low) __hiloint2double(high, low)
#else
#define high_half(x) ((u32)(f64_bits(x) >> 32))
#define low_half(x) ((u32)f64_bits(x))
#define join_f64(high, low) bits_f64((u64)(high) << 32 | (low))
#endif

#if IS_CUDA && __CUDA_ARCH__ >= 700
// The spectrum passes through once, so it stays out of L1, which the tables need.
DEVICE f64x2 fetch(const f64x2 *from) {
    f64x2 v;
    asm volatile("ld.global.L1::no_allocate.v2.f64 {%0, %1}, [%2];" : "=d"(v.x), "=d"(v.y) : "l"(from));
    return v;
}

// The low bits of x, as a signed number.
DEVICE i32 low_bits(i32 x, u32 bits) {
    asm("szext.clamp.s32 %0, %0, %1;" : "+r"(x) : "r"(bits));
    return x;
}
#else
DEVICE f64x2 fetch(GLOBAL const f64x2 *from) { return *from; }
DEVICE i32 low_bits(i32 x, u32 bits) { return (i32)((u32)x << (32 - bits)) >> (32 - bits); }
#endif
