-- The tables of SQLite's first six migrations, which explain them. Text is ordered by its bytes, as there.
CREATE TABLE settings (
    only_row BIGINT PRIMARY KEY CHECK (only_row = 1),
    address TEXT COLLATE "C" NOT NULL,
    acceptance TEXT COLLATE "C" NOT NULL,
    authority BYTEA NOT NULL
);

CREATE TABLE reference_values (
    release TEXT COLLATE "C" NOT NULL,
    platform TEXT COLLATE "C" NOT NULL,
    role TEXT COLLATE "C" NOT NULL,
    measurement TEXT COLLATE "C" NOT NULL,
    rowid BIGSERIAL,
    PRIMARY KEY (release, platform, role, measurement)
);

CREATE TABLE tokens (
    digest TEXT COLLATE "C" PRIMARY KEY,
    member TEXT COLLATE "C" NOT NULL,
    name TEXT COLLATE "C" NOT NULL,
    expires BIGINT NOT NULL
);

CREATE TABLE owners (name TEXT COLLATE "C" PRIMARY KEY, key TEXT COLLATE "C" NOT NULL);

CREATE TABLE hosts (
    name TEXT COLLATE "C" PRIMARY KEY,
    chip TEXT COLLATE "C",
    address TEXT COLLATE "C" NOT NULL,
    revoked BIGINT NOT NULL
);
CREATE INDEX hosts_by_chip ON hosts (chip);

CREATE TABLE root_vms (
    key TEXT COLLATE "C" PRIMARY KEY,
    host TEXT COLLATE "C" NOT NULL REFERENCES hosts,
    expires BIGINT NOT NULL
);

CREATE TABLE grants (
    id TEXT COLLATE "C" PRIMARY KEY,
    owner TEXT COLLATE "C" NOT NULL REFERENCES owners,
    envelope BYTEA NOT NULL,
    revoked BIGINT NOT NULL,
    changed BIGINT NOT NULL
);
CREATE INDEX grants_by_owner ON grants (owner, id);

CREATE TABLE granted_images (
    grant_id TEXT COLLATE "C" NOT NULL REFERENCES grants,
    image TEXT COLLATE "C" NOT NULL,
    reference TEXT COLLATE "C" NOT NULL,
    key BYTEA,
    PRIMARY KEY (grant_id, image)
);
CREATE INDEX granted_images_by_image ON granted_images (image);

CREATE TABLE binds (
    key TEXT COLLATE "C" PRIMARY KEY,
    launch BYTEA UNIQUE,
    nonce BYTEA NOT NULL UNIQUE,
    grant_id TEXT COLLATE "C" NOT NULL,
    mode TEXT COLLATE "C" NOT NULL,
    receipt BYTEA NOT NULL
);
CREATE INDEX binds_by_grant ON binds (grant_id, mode);

CREATE TABLE audit (
    number BIGINT PRIMARY KEY,
    time BIGINT NOT NULL,
    kind TEXT COLLATE "C" NOT NULL,
    actor TEXT COLLATE "C" NOT NULL,
    detail TEXT COLLATE "C" NOT NULL
);
CREATE TABLE resumed_disks (
    earlier TEXT COLLATE "C" PRIMARY KEY REFERENCES binds,
    later TEXT COLLATE "C" NOT NULL
);
CREATE TABLE names (
    vm TEXT COLLATE "C" NOT NULL REFERENCES binds,
    name TEXT COLLATE "C" NOT NULL,
    owner TEXT COLLATE "C" NOT NULL,
    unix_millis BIGINT NOT NULL,
    expires BIGINT NOT NULL,
    registration BYTEA NOT NULL,
    PRIMARY KEY (vm, name)
);
CREATE INDEX names_by_owner ON names (owner, name);
CREATE INDEX names_by_time ON names (unix_millis);
CREATE TABLE secrets (
    owner TEXT COLLATE "C" NOT NULL,
    name TEXT COLLATE "C" NOT NULL,
    changed BIGINT NOT NULL,
    value BYTEA NOT NULL,
    PRIMARY KEY (owner, name)
);
CREATE TABLE volumes (
    owner TEXT COLLATE "C" NOT NULL,
    name TEXT COLLATE "C" NOT NULL,
    key BYTEA NOT NULL,
    record TEXT COLLATE "C" NOT NULL,
    PRIMARY KEY (owner, name)
);
CREATE TABLE fleet_tokens (
    prefix TEXT COLLATE "C" PRIMARY KEY,
    digest TEXT COLLATE "C" NOT NULL UNIQUE,
    remaining BIGINT NOT NULL,
    expires BIGINT NOT NULL
);

CREATE TABLE host_status (
    name TEXT COLLATE "C" PRIMARY KEY REFERENCES hosts,
    record TEXT COLLATE "C" NOT NULL
);

CREATE TABLE host_evidence (
    name TEXT COLLATE "C" PRIMARY KEY REFERENCES hosts,
    time BIGINT NOT NULL,
    evidence BYTEA NOT NULL
);

CREATE TABLE answers (
    vm TEXT COLLATE "C" PRIMARY KEY REFERENCES binds,
    time BIGINT NOT NULL,
    binding BYTEA NOT NULL
);

CREATE TABLE restore (
    only_row BIGINT PRIMARY KEY CHECK (only_row = 1),
    backed_up BIGINT NOT NULL,
    restored BIGINT NOT NULL,
    is_confirmed BIGINT NOT NULL
);

CREATE TABLE retired_keys (
    owner TEXT COLLATE "C" NOT NULL REFERENCES owners,
    key TEXT COLLATE "C" NOT NULL,
    successor TEXT COLLATE "C" NOT NULL,
    PRIMARY KEY (owner, key)
);
