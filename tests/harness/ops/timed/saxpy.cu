KERNEL saxpy(GLOBAL f32* out, GLOBAL const f32* x, GLOBAL const f32* y, u64 n) {
    u64 i = global_id();
    if (i < n) out[i] = 2.5f * x[i] + y[i];
}
