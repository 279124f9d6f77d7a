//! The library through its public API, on the CPU device and the emulator.

mod gemm;
mod graphs;
mod lifecycle;
mod padded_rows;
mod views;
