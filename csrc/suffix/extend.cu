#include <cuda_runtime.h>

#include "extend.h"

namespace forerun::suffix {

// Requests take different branches, so each gets a block, and none waits for the rest of its warp.
__global__ void extend_kernel(Extension step) { extend_request(step, int32_t(blockIdx.x)); }

const char* extend_on_gpu(const Extension& step, int device, void* stream) {
  cudaError_t status = cudaSetDevice(device);
  if (status == cudaSuccess) {
    extend_kernel<<<step.requests, 1, 0, static_cast<cudaStream_t>(stream)>>>(step);
    status = cudaGetLastError();
  }
  return status == cudaSuccess ? nullptr : cudaGetErrorString(status);
}

}  // namespace forerun::suffix
