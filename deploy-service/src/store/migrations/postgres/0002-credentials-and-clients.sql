-- The tables of SQLite's eighth migration, which explains them.

CREATE TABLE credentials (
    owner TEXT COLLATE "C" NOT NULL,
    key TEXT COLLATE "C" NOT NULL,
    name TEXT COLLATE "C" NOT NULL,
    powers TEXT COLLATE "C" NOT NULL,
    created BIGINT NOT NULL,
    expires BIGINT NOT NULL,
    revoked BIGINT NOT NULL,
    PRIMARY KEY (owner, key)
);

CREATE TABLE origins (
    owner TEXT COLLATE "C" NOT NULL,
    image TEXT COLLATE "C" NOT NULL,
    digest TEXT COLLATE "C" NOT NULL,
    origin TEXT COLLATE "C" NOT NULL,
    PRIMARY KEY (owner, image, digest)
);

CREATE TABLE served_names (
    name TEXT COLLATE "C" PRIMARY KEY,
    owner TEXT COLLATE "C" NOT NULL,
    expires BIGINT NOT NULL,
    challenge TEXT COLLATE "C"
);

CREATE TABLE acme_accounts (
    owner TEXT COLLATE "C" PRIMARY KEY,
    key BYTEA NOT NULL
);
