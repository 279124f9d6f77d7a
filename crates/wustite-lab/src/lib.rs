//! Checks and times Wustite's operators. Internal: no stable API.
//!
//! A *gate* holds an operator against an f64 oracle, on the CPU device, the emulator or a GPU. A *benchmark* times one
//! row of the workloads. [`families`] has both for each operator family, written with what [`harness`] provides.

pub mod commands;
pub mod evidence;
pub mod families;
pub mod harness;
pub mod report;
