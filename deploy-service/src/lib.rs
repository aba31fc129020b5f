//! The Deploy Service: a domain's CA and lasting state.
