-- The VMs whose writable disk another VM has taken over.
CREATE TABLE resumed_disks (
    earlier TEXT PRIMARY KEY REFERENCES binds,
    later TEXT NOT NULL
) STRICT;
