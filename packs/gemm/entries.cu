// Making and inspecting matrices; none of it is timed. FORMAT is how entries are stored.

#define F64 0
#define F32 1
#define F16 2
#define BF16 3

#if FORMAT == F64
typedef f64 Stored;
typedef f64 Real;
#elif FORMAT == F32
typedef f32 Stored;
typedef f32 Real;
#else
typedef u16 Stored;
typedef f32 Real;
#endif

DEVICE Real widen(Stored x) {
#if FORMAT == BF16
    return bits_f32((u32)x << 16);
#elif FORMAT == F16 && IS_CUDA
    f32 wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x));
    return wide;
#elif FORMAT == F16 && IS_HIP
    return __builtin_bit_cast(_Float16, x);
#elif FORMAT == F16 && IS_VULKAN
    return f16tof32((u32)x);
#elif FORMAT == F16
    return vload_half(0, (const __private half *)&x);
#else
    return x;
#endif
}

// To the nearest, ties to even.
DEVICE Stored narrow(Real x) {
#if FORMAT == BF16
    return (f32_bits(x) + 0x7FFF + (f32_bits(x) >> 16 & 1)) >> 16;
#elif FORMAT == F16
    Stored bits;
#if IS_CUDA
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
#elif IS_HIP
    bits = __builtin_bit_cast(Stored, (_Float16)x);
#elif IS_VULKAN
    bits = (Stored)f32tof16(x);
#else
    vstore_half_rte(x, 0, (__private half *)&bits);
#endif
    return bits;
#else
    return x;
#endif
}

// One block a row.
KERNEL_OF(256, 1) fill(GLOBAL Stored *out, u32 order, u32 pitch, u32 series) {
    const u32 row = block_id();
    for (u32 column = thread_id(); column < pitch; column += 256) {
        const i64 value = row < order && column < order ? noise((u64)row * order + column, series, BITS) : 0;
        out[row * pitch + column] = narrow((Real)value / (Real)((u64)1 << (BITS - 1)));
    }
}

// An entry that is still poison, or is beyond what inputs within 1 can give, was never computed.
KERNEL_OF(256, 1) count_missing(GLOBAL u32 *missing, const GLOBAL Stored *c, u32 order, u32 pitch) {
    for (u32 column = thread_id(); column < order; column += 256)
        if (!(fabs(widen(c[block_id() * pitch + column])) <= 2 * order)) atomic_add32(missing, 1u);
}
