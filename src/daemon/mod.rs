//! The control thread.

pub mod socket;
pub mod status;
