# Every key of a pool in version 1.
version: 1
pools:
  h20: {accelerator_type: H20, tensor_parallel_size: 2, min_replicas: 2, max_replicas: 8}
  blocks: {drafter: z-lab/Qwen3-8B-DFlash-b16, beside: h20}
