-- Each VM's latest registration of each of its names.
CREATE TABLE names (
    vm TEXT NOT NULL REFERENCES binds,
    name TEXT NOT NULL,
    owner TEXT NOT NULL,
    unix_millis INTEGER NOT NULL,
    expires INTEGER NOT NULL,
    registration BLOB NOT NULL,
    PRIMARY KEY (vm, name)
) STRICT;
CREATE INDEX names_by_owner ON names (owner, name);
CREATE INDEX names_by_time ON names (unix_millis);
