-- The keys that owners have replaced, by their ids.
CREATE TABLE retired_keys (
    owner TEXT NOT NULL REFERENCES owners,
    key TEXT NOT NULL,
    successor TEXT NOT NULL,
    PRIMARY KEY (owner, key)
) STRICT;
