#include <cuda_runtime.h>

#include "extend.h"

namespace forerun::suffix {

// Requests take different branches, so each gets a block, and none waits for the rest of its warp.
__global__ void extend_kernel(ExtendArgs args) { extend_request(args, int32_t(blockIdx.x)); }

const char* extend_on_gpu(const ExtendArgs& args, int device, void* stream) {
  cudaError_t status = cudaSetDevice(device);
  if (status == cudaSuccess) {
    extend_kernel<<<args.requests, 1, 0, static_cast<cudaStream_t>(stream)>>>(args);
    status = cudaGetLastError();
  }
  return status == cudaSuccess ? nullptr : cudaGetErrorString(status);
}

}  // namespace forerun::suffix
