// Put before every kernel source, so that one text compiles as CUDA, HIP and OpenCL C.
// Launches are one-dimensional.

// IS_CUDA, IS_HIP and IS_OPENCL name the back end.
#if defined(__OPENCL_VERSION__)
#define IS_CUDA 0
#define IS_HIP 0
#define IS_OPENCL 1
#elif defined(__HIP__)
#define IS_CUDA 0
#define IS_HIP 1
#define IS_OPENCL 0
#else
#define IS_CUDA 1
#define IS_HIP 0
#define IS_OPENCL 0
#endif

#define IS_VULKAN 0  // which has prelude.slang in place of this file

// CUDA's language, which HIP shares: C++, __device__, dynamic shared memory, most intrinsics. Not PTX.
#define IS_CUDA_LIKE (IS_CUDA || IS_HIP)

// An NVIDIA card, under CUDA or OpenCL: both accept inline PTX.
#if IS_CUDA || defined(cl_nv_pragma_unroll)
#define IS_NVIDIA 1
#else
#define IS_NVIDIA 0
#endif

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef int i32;
typedef float f32;

#if IS_OPENCL
#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
typedef double f64;
typedef double2 f64x2;
#define make_f64x2(x, y) ((f64x2)((x), (y)))
#endif
typedef ulong u64;
typedef long i64;
#define make_u32x2(x, y) ((u32x2)((x), (y)))
#define make_u32x4(x, y, z, w) ((u32x4)((x), (y), (z), (w)))
#define make_i32x4(x, y, z, w) ((i32x4)((x), (y), (z), (w)))
#define make_f32x4(x, y, z, w) ((f32x4)((x), (y), (z), (w)))

#define KERNEL __kernel void
#define KERNEL_OF(threads, resident_blocks) __kernel __attribute__((reqd_work_group_size(threads, 1, 1))) void
#define DEVICE static inline __attribute__((always_inline))
#define GLOBAL __global
#define LOCAL __local
#define SHARED __local
#define CONSTANT __constant
#define RESTRICT restrict

#define thread_id() ((u32)get_local_id(0))
#define block_id() ((u32)get_group_id(0))
#define block_threads() ((u32)get_local_size(0))
#define grid_blocks() ((u32)get_num_groups(0))
#define sync_block() barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)

#define rol32(x, n) rotate((u32)(x), (u32)(n))
#define ror32(x, n) rotate((u32)(x), 0u - (u32)(n))
#define mulhi32(a, b) mul_hi((u32)(a), (u32)(b))
#define atomic_add32(p, v) atomic_add((p), (v))
#define atomic_max32(p, v) atomic_max((p), (v))
#define f32_bits(x) as_uint((f32)(x))
#define bits_f32(x) as_float((u32)(x))
#define f64_bits(x) as_ulong((f64)(x))
#define bits_f64(x) as_double((u64)(x))

#else
typedef unsigned long long u64;
typedef long long i64;
typedef double f64;
typedef double2 f64x2;
#define make_f64x2 make_double2
#define make_u32x2 make_uint2
#define make_u32x4 make_uint4
#define make_i32x4 make_int4
#define make_f32x4 make_float4

#define KERNEL extern "C" __global__ void
#define DEVICE static __device__ __forceinline__
#define GLOBAL
#define LOCAL
#define SHARED __shared__
#define CONSTANT __constant__
#define RESTRICT __restrict__

#define thread_id() threadIdx.x
#define block_id() blockIdx.x
#define block_threads() blockDim.x
#define grid_blocks() gridDim.x
#define sync_block() __syncthreads()

#define mulhi32(a, b) __umulhi((a), (b))
#define atomic_add32(p, v) atomicAdd((p), (v))
#define atomic_max32(p, v) atomicMax((p), (v))
#define f32_bits(x) __float_as_uint(x)
#define bits_f32(x) __uint_as_float(x)
#define f64_bits(x) ((u64)__double_as_longlong(x))
#define bits_f64(x) __longlong_as_double((i64)(x))
#endif

// A wave is NVIDIA's warp. wave_down gives the value of the thread `step` further on; the whole wave must call it.
#if IS_CUDA
#define KERNEL_OF(threads, resident_blocks) KERNEL __launch_bounds__(threads, resident_blocks)
#define wave_threads() 32
#define wave_down(value, step) __shfl_down_sync(~0u, (value), (step))
DEVICE u32 rol32(u32 x, u32 n) { return __funnelshift_l(x, x, n); }
DEVICE u32 ror32(u32 x, u32 n) { return __funnelshift_r(x, x, n); }
#elif IS_HIP
// HIP's second bound counts waves on a SIMD, not blocks.
#define KERNEL_OF(threads, resident_blocks) KERNEL __launch_bounds__(threads)
#if defined(__GFX8__) || defined(__GFX9__)
#define wave_threads() 64
#else
#define wave_threads() 32
#endif
#define wave_down(value, step) __shfl_down((value), (step))
DEVICE u32 rol32(u32 x, u32 n) { return __builtin_rotateleft32(x, n); }
DEVICE u32 ror32(u32 x, u32 n) { return __builtin_rotateright32(x, n); }
#endif

typedef uint2 u32x2;
typedef uint4 u32x4;
typedef int4 i32x4;
typedef float4 f32x4;

#define global_id() ((u64)block_id() * block_threads() + thread_id())
#define grid_threads() ((u64)grid_blocks() * block_threads())
