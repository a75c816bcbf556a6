//! The CUDA backend without a GPU: NVIDIA's compiler on every kernel, and the real host code and
//! kernel sources on an emulated GPU. One test uses a real GPU, where there is one.

#![cfg(target_os = "linux")]

// Tests start in the order of their names, and the longest is in this module.
mod all_stages_of_the_kit;
mod bad_input;
mod cluster;
mod compiler;
mod doctor;
mod full_size;
mod kernels;
mod latent;
mod machine;
mod mutations;
mod overlap;
#[cfg(feature = "rdma")]
mod rdma;
mod recurrent;
mod sampling;
mod steps;
mod tensor_cores;
mod tensor_parallel;
mod transfers;
mod tuning;
mod variants;
