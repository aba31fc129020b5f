CREATE TABLE volumes (
    owner TEXT NOT NULL,
    name TEXT NOT NULL,
    -- Encrypted.
    key BLOB NOT NULL,
    -- A VolumeRecord, as JSON.
    record TEXT NOT NULL,
    PRIMARY KEY (owner, name)
) STRICT;
