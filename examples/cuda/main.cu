// Times a = b + 3c, prints each sample, and then checks what the timed launches wrote.
#include <cstdio>
#include <cstdlib>
#include <vector>

#define CHECK(call)                                                   \
    if (cudaError_t error = (call)) {                                 \
        fprintf(stderr, "%s: %s\n", #call, cudaGetErrorString(error)); \
        exit(1);                                                      \
    }

__global__ void triad(float4* a, const float4* b, const float4* c) {
    size_t i = (size_t)blockIdx.x * blockDim.x + threadIdx.x;
    float4 x = b[i], y = c[i];
    a[i] = make_float4(x.x + 3 * y.x, x.y + 3 * y.y, x.z + 3 * y.z, x.w + 3 * y.w);
}

int main() {
    const size_t n = 1 << 26, bytes = n * sizeof(float);  // well past any card's L2 cache
    const int threads = 256, launches = 100, samples = 15, warm_ups = 5;

    std::vector<float> a(n), b(n), c(n);
    for (size_t i = 0; i < n; i++) {  // small integers, so that the check is exact
        b[i] = i % 1009;
        c[i] = i % 997;
    }
    float4 *da, *db, *dc;
    CHECK(cudaMalloc(&da, bytes));
    CHECK(cudaMalloc(&db, bytes));
    CHECK(cudaMalloc(&dc, bytes));
    CHECK(cudaMemset(da, 0xff, bytes));
    CHECK(cudaMemcpy(db, b.data(), bytes, cudaMemcpyHostToDevice));
    CHECK(cudaMemcpy(dc, c.data(), bytes, cudaMemcpyHostToDevice));

    cudaEvent_t start, stop;
    CHECK(cudaEventCreate(&start));
    CHECK(cudaEventCreate(&stop));
    for (int sample = -warm_ups; sample < samples; sample++) {
        CHECK(cudaEventRecord(start));
        for (int launch = 0; launch < launches; launch++) triad<<<n / 4 / threads, threads>>>(da, db, dc);
        CHECK(cudaGetLastError());
        CHECK(cudaEventRecord(stop));
        CHECK(cudaEventSynchronize(stop));
        float ms;
        CHECK(cudaEventElapsedTime(&ms, start, stop));
        if (sample >= 0) printf("%.1f GB/s\n", 3.0 * bytes * launches / ms / 1e6);
    }

    CHECK(cudaMemcpy(a.data(), da, bytes, cudaMemcpyDeviceToHost));
    size_t wrong = 0;
    for (size_t i = 0; i < n; i++) wrong += a[i] != b[i] + 3 * c[i];
    printf("%zu wrong\nOVERALL: %s\n", wrong, wrong ? "FAIL" : "PASS");
}
