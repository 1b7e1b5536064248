//! rctun
