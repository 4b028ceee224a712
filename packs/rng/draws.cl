// Philox4x32-10, and its words turned into values. Each function that takes `vector` gives that 16 bytes of an
// endless sequence, and reference.py defines the same sequences for the host.

typedef struct {
    u64 stream;  // the counter's upper half
    u32 key0, key1;
    u32 range, reject_below;  // for bounded integers; reject_below is 2^32 mod range
    u32 *lowest;  // given this, no draw is rejected, and it falls under reject_below if one should have been
} Generator;

// Its low word, then its high.
DEVICE u32x2 product(u32 a, u32 b) {
    u64 both = (u64)a * b;
#if IS_CUDA
    // Else the compiler may widen a factor that several products share, and add its upper half, zero, to each.
    asm("mul.wide.u32 %0, %1, %2;" : "=l"(both) : "r"(a), "r"(b));
#endif
    return make_u32x2((u32)both, (u32)(both >> 32));
}

DEVICE u32x4 philox(u64 block, u64 stream, u32 key0, u32 key1) {
    u32x4 c = make_u32x4((u32)block, (u32)(block >> 32), (u32)stream, (u32)(stream >> 32));
#pragma unroll
    for (int round = 0; round < 10; round++) {
        const u32x2 even = product(c.x, 0xd2511f53u), odd = product(c.z, 0xcd9e8d57u);
        c = make_u32x4(odd.y ^ c.y ^ key0, odd.x, even.y ^ c.w ^ key1, even.x);
        key0 += 0x9e3779b9u;
        key1 += 0xbb67ae85u;
    }
    return c;
}

#define EACH(function, v) make_u32x4(function(v.x), function(v.y), function(v.z), function(v.w))

DEVICE u32x4 bits(u64 vector, Generator g) { return philox(vector, g.stream, g.key0, g.key1); }

DEVICE u32 spread(u32 nibble) { return (nibble & 15) * 0x00204081u & 0x01010101u; }

DEVICE u32x4 bools(u64 vector, Generator g) {
    const u32x4 w = bits(vector >> 3, g);
    const u32 part = (u32)vector;
    const u32 word = (part & 4 ? (part & 2 ? w.w : w.z) : (part & 2 ? w.y : w.x)) >> (part & 1) * 16;
    return make_u32x4(spread(word), spread(word >> 4), spread(word >> 8), spread(word >> 12));
}

// Each half becomes its low 11 bits times 2^-11.
#if IS_CUDA
// Those bits, read as a half, are that times 2^-13: subnormals and the first normals lie on one line.
DEVICE u32 two_halves(u32 word) {
    asm("mul.f16x2 %0, %1, %2;" : "=r"(word) : "r"(word & 0x07ff07ffu), "r"(0x70007000u));
    return word;
}
#else
// The value times 2^-112, as a float, has the half's bits 13 places to the left.
DEVICE u32 half_bits(u32 x) { return f32_bits(fma(bits_f32(0x4b000000u | (x & 0x7ff)), 0x1p-123f, -0x1p-100f)); }
DEVICE u32 two_halves(u32 word) { return half_bits(word) >> 13 | half_bits(word >> 16) << 3; }
#endif

DEVICE u32x4 uniform16(u64 vector, Generator g) {
    const u32x4 w = bits(vector, g);
    return EACH(two_halves, w);
}

DEVICE u32 unit32(u32 word) { return f32_bits((f32)(word >> 8) * 0x1p-24f); }

DEVICE u32x4 uniform32(u64 vector, Generator g) {
    const u32x4 w = bits(vector, g);
    return EACH(unit32, w);
}

// Lemire's method. A rejected word is drawn again from the same place in the next stream, so no other word moves.
#define REJECTED(word) ((word) * g.range < g.reject_below)
DEVICE u32x4 accepted(u64 block, Generator g) {
    u32x4 w = bits(block, g);
    while (REJECTED(w.x) | REJECTED(w.y) | REJECTED(w.z) | REJECTED(w.w)) {
        g.stream++;
        const u32x4 again = bits(block, g);
        if (REJECTED(w.x)) w.x = again.x;
        if (REJECTED(w.y)) w.y = again.y;
        if (REJECTED(w.z)) w.z = again.z;
        if (REJECTED(w.w)) w.w = again.w;
    }
    return w;
}

DEVICE u32x4 draw(u64 block, Generator g) { return g.lowest ? bits(block, g) : accepted(block, g); }

DEVICE u32 scaled(u32 word, Generator g) {
    const u32x2 both = product(word, g.range);
    if (g.lowest) *g.lowest = min(*g.lowest, both.x);
    return both.y;
}

DEVICE u32x4 below32(u64 vector, Generator g) {
    const u32x4 w = draw(vector, g);
    return make_u32x4(scaled(w.x, g), scaled(w.y, g), scaled(w.z, g), scaled(w.w, g));
}

DEVICE u32x4 below64(u64 vector, Generator g) {
    const u32x4 w = draw(vector >> 1, g);
    return make_u32x4(scaled(vector & 1 ? w.z : w.x, g), 0, scaled(vector & 1 ? w.w : w.y, g), 0);
}

DEVICE f32 above_zero(u32 word) { return fma((f32)word, 0x1p-32f, 0x1p-33f); }

#if IS_CUDA
// The hardware's logarithm is within 2^-22, which near u = 1 would be most of the result. There, -ln u is
// (1 - u) times a Chebyshev fit. Each fit has just the range and the terms that keep to half of the checks' limit.
// Its steps are predicated, which needs no selection after them and draws no power in the other threads.
DEVICE f32 rough_log2(f32 u) {
    asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(u) : "f"(u));
    return u;
}

DEVICE f32 minus_log32(f32 u) {
    f32 value = -0.69314718f * rough_log2(u);
    asm("{ .reg .pred near; setp.gt.f32 near, %1, %3;"
        "@near fma.rn.f32 %0, %1, %4, %5; @near fma.rn.f32 %0, %0, %1, %6; @near fma.rn.f32 %0, %2, %0, %0; }"
        : "+f"(value) : "f"(u), "f"(-u), "f"(1 - 0x1p-4f), "f"(0.35816297f), "f"(-1.2157346f), "f"(1.8575736f));
    return value;
}

DEVICE f32 radius32(f32 u) {
    f32 value = -1.38629436f * rough_log2(u);
    asm("{ .reg .pred near; setp.gt.f32 near, %1, %3;"
        "@near fma.rn.f32 %0, %1, %4, %5; @near fma.rn.f32 %0, %2, %0, %0; sqrt.approx.ftz.f32 %0, %0; }"
        : "+f"(value) : "f"(u), "f"(-u), "f"(1 - 0x1p-6f), "f"(-1.0105246f), "f"(3.010504f));
    return value;
}
#define cos32 __cosf
#define sin32 __sinf
#else
DEVICE f32 minus_log32(f32 u) { return 0.0f - log(u); }
DEVICE f32 radius32(f32 u) { return sqrt(2.0f * minus_log32(u)); }
#define cos32 cos
#define sin32 sin
#endif

// Box and Muller's pair. The angle is signed, since the hardware's sine is best between -pi and pi.
DEVICE u32x2 normal_pair32(u32 radius_word, u32 angle_word) {
    const f32 radius = radius32(above_zero(radius_word)), angle = (f32)(i32)angle_word * (3.14159265f * 0x1p-31f);
    return make_u32x2(f32_bits(radius * cos32(angle)), f32_bits(radius * sin32(angle)));
}

DEVICE u32x4 normal32(u64 vector, Generator g) {
    const u32x4 w = bits(vector, g);
    const u32x2 low = normal_pair32(w.x, w.y), high = normal_pair32(w.z, w.w);
    return make_u32x4(low.x, low.y, high.x, high.y);
}

DEVICE u32x4 exponential32(u64 vector, Generator g) {
    const u32x4 w = bits(vector, g);
#define EXPONENTIAL(word) f32_bits(minus_log32(above_zero(word)))
    return EACH(EXPONENTIAL, w);
}

#if HAS_F64
DEVICE u32x4 two_doubles(f64 first, f64 second) {
    const u64 low = f64_bits(first), high = f64_bits(second);
    return make_u32x4((u32)low, (u32)(low >> 32), (u32)high, (u32)(high >> 32));
}

DEVICE u64 top53(u32 low, u32 high) { return ((u64)high << 32 | low) >> 11; }

DEVICE u32x4 uniform64(u64 vector, Generator g) {
    const u32x4 w = bits(vector, g);
    return two_doubles((f64)top53(w.x, w.y) * 0x1p-53, (f64)top53(w.z, w.w) * 0x1p-53);
}

// Chebyshev fits in z = x^2, highest power first, each good to the last bit or two of a double:
// (2 atanh(x) / x - 2) / z for |x| < 0.1716, and sin(x pi/2) / x and (cos(x pi/2) - 1) / z for |x| <= 1/2.
// The library's functions spend as much again on arguments that cannot arise here.
#define TERMS 7
CONSTANT f64 ATANH[TERMS] = {0.1461646748186761, 0.15331720160725443, 0.18182889168578373, 0.22222211134200548,
                             0.2857142862597913, 0.39999999999899494, 0.666666666666667};
CONSTANT f64 SINE[TERMS] = {5.633933781537854e-08, -3.59864335298231e-06, 0.0001604411507421909,
                            -0.004681754132340976, 0.07969262624604301, -0.6459640975062443, 1.5707963267948966};
CONSTANT f64 COSINE[TERMS] = {-6.329396344967424e-09, 4.710678405505227e-07, -2.5202039028029178e-05,
                              0.0009192602745468447, -0.020863480763340773, 0.2536695079010478, -1.2337005501361697};
#define HORNER(c, z) fma(fma(fma(fma(fma(fma(c[0], z, c[1]), z, c[2]), z, c[3]), z, c[4]), z, c[5]), z, c[6])

DEVICE f64 reciprocal(f64 x) {
    f64 guess;
#if IS_CUDA
    asm("rcp.approx.ftz.f64 %0, %1;" : "=d"(guess) : "d"(x));
#else
    guess = 1.0f / (f32)x;
#endif
    const f64 error = fma(x, -guess, 1.0);
    return fma(fma(error, error, error), guess, guess);
}

// -ln u, for u an odd multiple of 2^-53.
DEVICE f64 minus_log64(u32 low, u32 high) {
    // u * 2^53 = m * 2^exponent, with m between sqrt(1/2) and sqrt(2); and ln m = 2 atanh x.
    const u64 whole = f64_bits((f64)(top53(low, high) | 1));
    const i32 exponent = (i32)((u32)(whole >> 32) - 0x3fe6a09eu) >> 20;
    const f64 m = bits_f64(whole - ((u64)exponent << 52));
    const f64 x = (m - 1.0) * reciprocal(m + 1.0), z = x * x;
    return fma((f64)(53 - exponent), 0.6931471805599453, -x * fma(HORNER(ATANH, z), z, 2.0));
}

// The angle's low 52 bits place it within 45 degrees of an axis, and its top two bits choose the axis.
DEVICE u32x4 normal64(u64 vector, Generator g) {
    const u32x4 w = bits(vector, g);
    const f64 radius = bits_f64(f64_bits(sqrt(2.0 * minus_log64(w.x, w.y))) ^ (u64)(w.w & 0x80000000u) << 32);
    const f64 x = bits_f64((u64)(0x3ff00000u | (w.w & 0xfffffu)) << 32 | w.z) - 1.5, z = x * x;
    const f64 along = radius * fma(HORNER(COSINE, z), z, 1.0), across = radius * x * HORNER(SINE, z);
    return w.w & 0x40000000u ? two_doubles(across, along) : two_doubles(along, across);
}

DEVICE u32x4 exponential64(u64 vector, Generator g) {
    const u32x4 w = bits(vector, g);
    return two_doubles(minus_log64(w.x, w.y), minus_log64(w.z, w.w));
}
#endif
