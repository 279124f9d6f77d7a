//! wustite-kernels
