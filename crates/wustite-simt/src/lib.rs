//! wustite-simt
