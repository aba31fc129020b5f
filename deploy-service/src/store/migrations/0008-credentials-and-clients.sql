-- Owners' limited credentials, by the ids of their keys.
CREATE TABLE credentials (
    owner TEXT NOT NULL,
    key TEXT NOT NULL,
    name TEXT NOT NULL,
    powers TEXT NOT NULL,
    created INTEGER NOT NULL,
    expires INTEGER NOT NULL,
    revoked INTEGER NOT NULL,
    PRIMARY KEY (owner, key)
) STRICT;

-- What granted images were made from, for each digest by which a registry has them.
CREATE TABLE origins (
    owner TEXT NOT NULL,
    image TEXT NOT NULL,
    digest TEXT NOT NULL,
    origin TEXT NOT NULL,
    PRIMARY KEY (owner, image, digest)
) STRICT;

-- Whose each name in a TLS port's certificate is, and until when.
CREATE TABLE served_names (
    name TEXT PRIMARY KEY,
    owner TEXT NOT NULL,
    expires INTEGER NOT NULL,
    -- The digest that the ACME server is waiting for.
    challenge TEXT
) STRICT;

CREATE TABLE acme_accounts (
    owner TEXT PRIMARY KEY,
    -- Encrypted.
    key BLOB NOT NULL
) STRICT;
