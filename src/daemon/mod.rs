//! The control thread.

pub mod status;
