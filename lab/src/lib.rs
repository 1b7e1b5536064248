//! Guests, namespaces and traffic for tests and benchmarks.
