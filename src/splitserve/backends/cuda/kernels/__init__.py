"""Triton kernels, each beside the function that launches it.

Values are widened to float32 as they are loaded. Counts that change from step to step are never
specialised on, so that nothing is compiled once the instance is serving. An offset that can pass
2**31, as any into a KV pool can, is computed in 64 bits.
"""
