//! Kata pods with VFs on a real Kubernetes cluster of two emulated nodes.

mod cluster;
mod monitoring;
mod pair;
mod turnover;
