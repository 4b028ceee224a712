// What prelude.h defines, for Slang. A kernel is a plain function here: slang.py writes the entry point that calls it.

#define IS_CUDA 0
#define IS_HIP 0
#define IS_OPENCL 0
#define IS_VULKAN 1
#define IS_CUDA_LIKE 0
#define IS_NVIDIA 0

typedef uint8_t u8;
typedef uint16_t u16;
typedef uint u32;
typedef int i32;
typedef uint64_t u64;
typedef int64_t i64;
typedef float f32;
typedef double f64;
typedef uint2 u32x2;
typedef uint4 u32x4;
typedef int4 i32x4;
typedef float4 f32x4;
typedef double2 f64x2;
#define make_u32x2 uint2
#define make_u32x4 uint4
#define make_i32x4 int4
#define make_f32x4 float4
#define make_f64x2 double2

#define KERNEL void
#define KERNEL_OF(threads, resident_blocks) void
#define DEVICE [ForceInline]
#define GLOBAL
#define LOCAL __ref
#define SHARED static groupshared
#define CONSTANT static const
#define RESTRICT
#define __attribute__(attributes)

DEVICE Element *operator +=<Element>(inout Element *pointer, i64 count) { return pointer = pointer + count; }
DEVICE Element *operator -=<Element>(inout Element *pointer, i64 count) { return pointer = pointer - count; }

static u32 gpubench_thread, gpubench_block, gpubench_threads, gpubench_blocks;
#define thread_id() gpubench_thread
#define block_id() gpubench_block
#define block_threads() gpubench_threads
#define grid_blocks() gpubench_blocks
#define global_id() ((u64)block_id() * block_threads() + thread_id())
#define grid_threads() ((u64)grid_blocks() * block_threads())

// Slang's own barriers either leave out global memory, or order it for the whole card, which is slow.
DEVICE void sync_block() {
    spirv_asm { OpControlBarrier Workgroup Workgroup AcquireRelease|UniformMemory|WorkgroupMemory };
}

DEVICE u32 rol32(u32 x, u32 n) { return x << (n & 31) | x >> (-n & 31); }
DEVICE u32 ror32(u32 x, u32 n) { return x >> (n & 31) | x << (-n & 31); }
DEVICE u32 mulhi32(u32 a, u32 b) { return (u32)((u64)a * b >> 32); }
#define atomic_add32(p, v) __atomic_add(*(p), (v))
#define atomic_max32(p, v) __atomic_max(*(p), (v))
#define f32_bits(x) asuint((f32)(x))
#define bits_f32(x) asfloat((u32)(x))
#define f64_bits(x) bit_cast<u64>((f64)(x))
#define bits_f64(x) bit_cast<f64>((u64)(x))

// The functions that CUDA and OpenCL C share, and that Slang knows by another name.
#define fabs abs
#define fmin min
#define fmax max

// SPIR-V has these only in f32. Slang would take an f64 all the same, and give a rough answer or none.
#define NO_F64(name, ...) [deprecated("Vulkan has it only in f32")] f64 name(__VA_ARGS__) { return 0; }
NO_F64(exp, f64 x) NO_F64(exp2, f64 x) NO_F64(exp10, f64 x) NO_F64(pow, f64 x, f64 y)
NO_F64(log, f64 x) NO_F64(log2, f64 x) NO_F64(log10, f64 x)
NO_F64(sin, f64 x) NO_F64(cos, f64 x) NO_F64(tan, f64 x) NO_F64(sinpi, f64 x) NO_F64(cospi, f64 x)
NO_F64(asin, f64 x) NO_F64(acos, f64 x) NO_F64(atan, f64 x) NO_F64(atan2, f64 y, f64 x)
NO_F64(sinh, f64 x) NO_F64(cosh, f64 x) NO_F64(tanh, f64 x)
