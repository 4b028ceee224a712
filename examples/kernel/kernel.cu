// KERNEL, GLOBAL and global_id() come from the prelude, which makes this file both CUDA and OpenCL.
KERNEL saxpy(GLOBAL f32* out, f32 a, GLOBAL const f32* x, GLOBAL const f32* y, u64 n) {
    u64 i = global_id();
    if (i < n) out[i] = a * x[i] + y[i];
}
