kind: multi_gpu
