//! A library to preload, which makes a software RDMA device behave as some cards do.
#![allow(unsafe_code, reason = "it stands in for functions of C libraries")]

mod guid;
mod verbs;
