//! From YAML to grants, and back.
#![cfg(test)]

mod checking;
mod claims;
mod editing;
mod importing;
mod kubelet;
mod network;
mod refusals;
mod spelling;
mod support;
mod terms;
