//! Grants, the allow-or-refuse decision and the OCI spec builder.
