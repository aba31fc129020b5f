//! PID 1 of a container VM.
