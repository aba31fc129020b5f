//! Copying a domain's rows from one database to another.

use tcx_pki::Result;

use super::{Tables, tables::places};

/// Few enough that a page of the largest secrets is small.
const PAGE: u32 = 64;

/// Each table, its key and its other columns. One comes after those that it refers to.
const COPIED: [(&str, &str, &str); 19] = [
    ("settings", "only_row", "address, acceptance, authority"),
    ("restore", "only_row", "backed_up, restored, is_confirmed"),
    ("owners", "name", "key"),
    ("retired_keys", "owner, key", "successor"),
    ("credentials", "owner, key", "name, powers, created, expires, revoked"),
    ("origins", "owner, image, digest", "origin"),
    ("served_names", "name", "owner, expires, challenge"),
    ("acme_accounts", "owner", "key"),
    ("hosts", "name", "chip, address, revoked"),
    ("host_status", "name", "record"),
    ("host_evidence", "name", "time, evidence"),
    ("root_vms", "key", "host, expires"),
    ("grants", "id", "owner, envelope, revoked, changed"),
    ("granted_images", "grant_id, image", "reference, key"),
    ("binds", "key", "launch, nonce, grant_id, mode, receipt"),
    ("resumed_disks", "earlier", "later"),
    ("secrets", "owner, name", "changed, value"),
    ("volumes", "owner, name", "key, record"),
    ("audit", "number", "time, kind, actor, detail"),
];

/// A copy would bring used tokens back to life. The others last for a minute or less.
#[cfg(test)]
const LEFT: [&str; 4] = ["tokens", "fleet_tokens", "answers", "names"];

pub fn copy(from: &dyn Tables, to: &dyn Tables) -> Result<()> {
    // These keep the order in which they were added, which is not that of their key.
    from.references()?.iter().try_for_each(|row| to.put_reference(row))?;
    let (from, to) = (from.sql(), to.sql());
    for (table, key, rest) in COPIED {
        let columns = format!("{key}, {rest}");
        let (key_width, width) = (key.split(',').count(), columns.split(',').count());
        let insert = format!("INSERT INTO {table} ({columns}) VALUES ({})", places(width));
        let (mut condition, mut last) = (String::new(), Vec::new());
        loop {
            let page = from.query(
                &format!("SELECT {columns} FROM {table} {condition} ORDER BY {key} LIMIT {PAGE}"),
                &last,
            )?;
            page.iter().try_for_each(|row| to.query(&insert, &row.0).map(drop))?;
            let Some(row) = page.last() else { break };
            (condition, last) =
                (format!("WHERE ({key}) > ({})", places(key_width)), row.0[..key_width].into());
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;
    use crate::store::{Sqlite, transact};

    #[test]
    fn no_table_or_column_is_forgotten() {
        let dir = tempfile::tempdir().unwrap();
        let sql = "SELECT t.name, c.name FROM sqlite_schema t, pragma_table_info(t.name) c
                   WHERE t.type = 'table' AND t.name NOT LIKE 'sqlite%' AND t.name <> 'reference_values'";
        let rows =
            transact(&Sqlite::create(&dir.path().join("db")).unwrap(), |tables| tables.sql().query(sql, &[]));
        let found = rows.unwrap().into_iter().map(|row| (row.text(0).unwrap(), row.text(1).unwrap()));
        let found: BTreeSet<(String, String)> =
            found.filter(|(table, _): &(String, _)| !LEFT.contains(&&**table)).collect();
        let listed = COPIED.iter().flat_map(|&(table, key, rest)| {
            key.split(", ")
                .chain(rest.split_terminator(", "))
                .map(move |column| (table.into(), column.into()))
        });
        assert_eq!(found, listed.collect());
    }
}
