//! What an owner does, for the shim and the CLI.
