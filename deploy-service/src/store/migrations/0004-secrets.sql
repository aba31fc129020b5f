CREATE TABLE secrets (
    owner TEXT NOT NULL,
    name TEXT NOT NULL,
    changed INTEGER NOT NULL,
    -- Encrypted.
    value BLOB NOT NULL,
    PRIMARY KEY (owner, name)
) STRICT;
