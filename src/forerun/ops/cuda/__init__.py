"""The operators in Triton. A pass is one upload and one CUDA graph, and its verification is one transfer back."""
