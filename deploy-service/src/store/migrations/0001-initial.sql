CREATE TABLE settings (
    only_row INTEGER PRIMARY KEY CHECK (only_row = 1),
    address TEXT NOT NULL,
    acceptance TEXT NOT NULL,
    authority BLOB NOT NULL
) STRICT;

CREATE TABLE reference_values (
    release TEXT NOT NULL,
    platform TEXT NOT NULL,
    role TEXT NOT NULL,
    measurement TEXT NOT NULL,
    PRIMARY KEY (release, platform, role, measurement)
) STRICT;

CREATE TABLE tokens (
    digest TEXT PRIMARY KEY,
    member TEXT NOT NULL,
    name TEXT NOT NULL,
    expires INTEGER NOT NULL
) STRICT;

CREATE TABLE owners (name TEXT PRIMARY KEY, key TEXT NOT NULL) STRICT;

CREATE TABLE hosts (
    name TEXT PRIMARY KEY,
    chip TEXT,
    address TEXT NOT NULL,
    revoked INTEGER NOT NULL
) STRICT;
CREATE INDEX hosts_by_chip ON hosts (chip);

CREATE TABLE root_vms (
    key TEXT PRIMARY KEY,
    host TEXT NOT NULL REFERENCES hosts,
    expires INTEGER NOT NULL
) STRICT;

CREATE TABLE grants (
    id TEXT PRIMARY KEY,
    owner TEXT NOT NULL REFERENCES owners,
    envelope BLOB NOT NULL,
    revoked INTEGER NOT NULL,
    changed INTEGER NOT NULL
) STRICT;
CREATE INDEX grants_by_owner ON grants (owner, id);

CREATE TABLE granted_images (
    grant_id TEXT NOT NULL REFERENCES grants,
    image TEXT NOT NULL,
    reference TEXT NOT NULL,
    key BLOB,
    PRIMARY KEY (grant_id, image)
) STRICT;
CREATE INDEX granted_images_by_image ON granted_images (image);

CREATE TABLE binds (
    key TEXT PRIMARY KEY,
    launch BLOB UNIQUE,
    nonce BLOB NOT NULL UNIQUE,
    grant_id TEXT NOT NULL,
    mode TEXT NOT NULL,
    receipt BLOB NOT NULL
) STRICT;
CREATE INDEX binds_by_grant ON binds (grant_id, mode);

CREATE TABLE audit (
    number INTEGER PRIMARY KEY AUTOINCREMENT,
    time INTEGER NOT NULL,
    kind TEXT NOT NULL,
    actor TEXT NOT NULL,
    detail TEXT NOT NULL
) STRICT;
