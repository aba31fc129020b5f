//! Sealing and converting, with the real `mkfs.erofs`. The Docker daemon is left to `tests/vm/seal.sh`.
#![cfg(test)]

mod convert;
mod directories;
mod errors;
mod fixture;
mod registry;
mod stores;
