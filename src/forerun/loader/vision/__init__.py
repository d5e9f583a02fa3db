"""A checkpoint's vision tower, from safetensors, from llama.cpp's mmproj file, or from inside Ollama's file."""
