-- Tokens that each enrol several hosts, under names that begin with the prefix.
CREATE TABLE fleet_tokens (
    prefix TEXT PRIMARY KEY,
    digest TEXT NOT NULL UNIQUE,
    remaining INTEGER NOT NULL,
    expires INTEGER NOT NULL
) STRICT;

CREATE TABLE host_status (
    name TEXT PRIMARY KEY REFERENCES hosts,
    -- A HostStatus, as JSON.
    record TEXT NOT NULL
) STRICT;

-- What each host's Root VM last showed, whether or not it was accepted.
CREATE TABLE host_evidence (
    name TEXT PRIMARY KEY REFERENCES hosts,
    time INTEGER NOT NULL,
    evidence BLOB NOT NULL
) STRICT;

-- The latest binds' answers, for a Root VM that did not hear one.
CREATE TABLE answers (
    vm TEXT PRIMARY KEY REFERENCES binds,
    time INTEGER NOT NULL,
    -- Encrypted.
    binding BLOB NOT NULL
) STRICT;

-- The latest restore from a backup.
CREATE TABLE restore (
    only_row INTEGER PRIMARY KEY CHECK (only_row = 1),
    backed_up INTEGER NOT NULL,
    restored INTEGER NOT NULL,
    is_confirmed INTEGER NOT NULL
) STRICT;
