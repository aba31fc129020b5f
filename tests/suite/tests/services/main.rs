//! The real Deploy Service, Root VM and agent, in one process and over their real protocols. Only
//! the host's relays, the security processor and the guest's kernel are stand-ins.
#![cfg(test)]

mod agent;
mod applications;
mod attest;
mod backups;
mod binds;
mod channels;
mod credentials;
mod dependencies;
mod enrolment;
mod every_call;
mod exec;
mod grants;
mod hostile_shim;
mod kept_disks;
mod names;
mod outside;
mod oversight;
mod owner;
mod pod_binds;
mod remote;
mod replicas;
mod root_vms;
mod rotation;
mod samples;
mod secrets;
mod store;
mod volumes;
mod world;
mod wrapped;
