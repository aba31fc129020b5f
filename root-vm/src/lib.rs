//! PID 1 of the Root VM.
