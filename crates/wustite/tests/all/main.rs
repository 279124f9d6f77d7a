//! The library through its public API, on the CPU device and the emulator.

mod graphs;
mod lifecycle;
mod views;
