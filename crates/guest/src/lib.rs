//! PID 1 start-up and the evidence source of a guest.
