//! wustite
