"""Pipeline parallelism for PaddlePaddle static graphs."""
