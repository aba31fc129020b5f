//! The SQL.

use rusqlite::{Connection, Params, Row, params, types::Type};
use serde::de::DeserializeOwned;
use tcx_evidence::Reference;
use tcx_pki::{Digest, Name, Result, Time, encoding::to_json};
use tcx_policy::secrets::SecretName;

use super::failed;
use crate::store::{
    BindRow, Event, GrantFilter, GrantRow, GrantedImage, HostRow, NameRow, ReferenceRow, Repeated, Settings,
    Tables, TokenRow, VolumeRow,
};

const HOSTS: &str = "SELECT name, chip, address, revoked FROM hosts";

pub struct Rows<'a>(pub &'a Connection);

impl Rows<'_> {
    fn run(&self, sql: &str, params: impl Params) -> Result<usize> {
        self.0.prepare_cached(sql).and_then(|mut statement| statement.execute(params)).map_err(failed)
    }

    fn all<T>(
        &self,
        sql: &str,
        params: impl Params,
        read: impl Fn(&Row<'_>) -> rusqlite::Result<T>,
    ) -> Result<Vec<T>> {
        self.0
            .prepare_cached(sql)
            .and_then(|mut statement| statement.query_map(params, read)?.collect())
            .map_err(failed)
    }

    fn one<T>(
        &self,
        sql: &str,
        params: impl Params,
        read: impl Fn(&Row<'_>) -> rusqlite::Result<T>,
    ) -> Result<Option<T>> {
        Ok(self.all(sql, params, read)?.pop())
    }

    fn exists(&self, sql: &str, params: impl Params) -> Result<bool> {
        Ok(self.one(sql, params, |_| Ok(()))?.is_some())
    }
}

impl Tables for Rows<'_> {
    fn settings(&self) -> Result<Option<Settings>> {
        self.one("SELECT address, acceptance, authority FROM settings", [], |row| {
            let acceptance = serde_json::from_str(&row.get::<_, String>(1)?).map_err(|e| unreadable(1, e))?;
            Ok(Settings { address: row.get(0)?, acceptance, authority: row.get(2)? })
        })
    }

    fn put_settings(&self, Settings { address, acceptance, authority }: &Settings) -> Result<()> {
        let acceptance = String::from_utf8_lossy(&to_json(acceptance)?).into_owned();
        self.run("REPLACE INTO settings VALUES (1, ?, ?, ?)", params![address, acceptance, authority])
            .map(drop)
    }

    fn references(&self) -> Result<Vec<ReferenceRow>> {
        self.all(
            "SELECT release, platform, role, measurement FROM reference_values ORDER BY rowid",
            [],
            |row| {
                let reference =
                    Reference { platform: text(row, 1)?, role: text(row, 2)?, measurement: text(row, 3)? };
                Ok(ReferenceRow { release: row.get(0)?, reference })
            },
        )
    }

    fn put_reference(&self, ReferenceRow { release, reference }: &ReferenceRow) -> Result<()> {
        let values = params![
            release,
            reference.platform.to_string(),
            reference.role.to_string(),
            reference.measurement.to_string()
        ];
        self.run("REPLACE INTO reference_values VALUES (?, ?, ?, ?)", values).map(drop)
    }

    fn remove_references(&self, release: &str) -> Result<usize> {
        self.run("DELETE FROM reference_values WHERE release = ?", [release])
    }

    fn put_token(&self, digest: Digest, TokenRow { member, name, expires }: &TokenRow) -> Result<()> {
        let values = params![digest.to_string(), member.to_string(), name.as_str(), signed(expires.0)];
        self.run("REPLACE INTO tokens VALUES (?, ?, ?, ?)", values).map(drop)
    }

    fn take_token(&self, digest: Digest) -> Result<Option<TokenRow>> {
        self.one(
            "DELETE FROM tokens WHERE digest = ? RETURNING member, name, expires",
            [digest.to_string()],
            |row| Ok(TokenRow { member: text(row, 0)?, name: text(row, 1)?, expires: Time(number(row, 2)?) }),
        )
    }

    fn has_owner(&self, name: &Name) -> Result<bool> {
        self.exists("SELECT 1 FROM owners WHERE name = ?", [name.as_str()])
    }

    fn put_owner(&self, name: &Name, key: Digest) -> Result<()> {
        self.run(
            "INSERT INTO owners VALUES (?1, ?2) ON CONFLICT (name) DO UPDATE SET key = ?2",
            [name.to_string(), key.to_string()],
        )
        .map(drop)
    }

    fn hosts(&self) -> Result<Vec<HostRow>> {
        self.all(&format!("{HOSTS} ORDER BY name"), [], host)
    }

    fn host(&self, name: &Name) -> Result<Option<HostRow>> {
        self.one(&format!("{HOSTS} WHERE name = ?"), [name.as_str()], host)
    }

    fn host_with_chip(&self, chip: &str) -> Result<Option<HostRow>> {
        self.one(&format!("{HOSTS} WHERE chip = ?"), [chip], host)
    }

    fn put_host(&self, HostRow { name, chip, address, revoked }: &HostRow) -> Result<()> {
        let sql = "INSERT INTO hosts VALUES (?1, ?2, ?3, ?4) ON CONFLICT (name) DO UPDATE SET chip = ?2, address = ?3, revoked = ?4";
        self.run(sql, params![name.as_str(), chip, address, revoked]).map(drop)
    }

    fn put_root_vm(&self, key: Digest, host: &Name, expires: Time, now: Time) -> Result<()> {
        self.run("DELETE FROM root_vms WHERE expires < ?", [signed(now.0)])?;
        self.run(
            "REPLACE INTO root_vms VALUES (?, ?, ?)",
            params![key.to_string(), host.as_str(), signed(expires.0)],
        )
        .map(drop)
    }

    fn root_vms(&self, now: Time) -> Result<Vec<Digest>> {
        let sql = "SELECT key FROM root_vms JOIN hosts ON name = host WHERE expires >= ? AND NOT revoked ORDER BY key";
        self.all(sql, [signed(now.0)], |row| text(row, 0))
    }

    fn grants(&self, filter: GrantFilter<'_>, limit: u32) -> Result<Vec<GrantRow>> {
        // Each condition is written only when it is set, so that its index is used.
        let sql = format!(
            "SELECT id, owner, envelope, revoked, changed, (SELECT count(*) FROM binds WHERE grant_id = id AND mode = 'granted')
             FROM grants WHERE id >= ?1 AND id < ?1 || 'g' AND id > ?2 AND {} AND {} ORDER BY id LIMIT ?5",
            if filter.owner.is_some() { "owner = ?3" } else { "?3 IS NULL" },
            if filter.image.is_some() { "id IN (SELECT grant_id FROM granted_images WHERE image = ?4)" } else { "?4 IS NULL" },
        );
        let values = params![
            filter.id_prefix,
            filter.id_after,
            filter.owner.map(Name::as_str),
            filter.image.map(|id| id.to_string()),
            limit
        ];
        let mut grants = self.all(&sql, values, |row| {
            Ok(GrantRow {
                id: text(row, 0)?,
                owner: text(row, 1)?,
                envelope: row.get(2)?,
                images: Vec::new(),
                revoked: row.get(3)?,
                changed: Time(number(row, 4)?),
                binds: number(row, 5)?,
            })
        })?;
        for grant in &mut grants {
            let sql = "SELECT image, reference, key FROM granted_images WHERE grant_id = ? ORDER BY image";
            grant.images = self.all(sql, [grant.id.to_string()], |row| {
                Ok(GrantedImage { id: text(row, 0)?, reference: row.get(1)?, key: row.get(2)? })
            })?;
        }
        Ok(grants)
    }

    fn put_grant(&self, grant: &GrantRow) -> Result<()> {
        let id = grant.id.to_string();
        let sql = "INSERT INTO grants VALUES (?1, ?2, ?3, ?4, ?5) ON CONFLICT (id) DO UPDATE SET envelope = ?3, revoked = ?4, changed = ?5";
        self.run(
            sql,
            params![id, grant.owner.as_str(), grant.envelope, grant.revoked, signed(grant.changed.0)],
        )?;
        grant.images.iter().try_for_each(|image| {
            self.run(
                "REPLACE INTO granted_images VALUES (?, ?, ?, ?)",
                params![id, image.id.to_string(), image.reference, image.key],
            )
            .map(drop)
        })
    }

    fn earlier_bind(
        &self,
        nonce: &[u8; 32],
        key: Digest,
        launch: Option<[u8; 32]>,
    ) -> Result<Option<Repeated>> {
        Ok(if self.exists("SELECT 1 FROM binds WHERE nonce = ?", [nonce])? {
            Some(Repeated::Nonce)
        } else if self.exists("SELECT 1 FROM binds WHERE key = ?", [key.to_string()])? {
            Some(Repeated::Key)
        } else {
            self.exists("SELECT 1 FROM binds WHERE launch = ?", [launch])?.then_some(Repeated::Launch)
        })
    }

    fn put_bind(&self, BindRow { key, launch, nonce, grant, mode, receipt }: &BindRow) -> Result<()> {
        let values = params![key.to_string(), launch, nonce, grant.to_string(), mode.to_string(), receipt];
        self.run("INSERT INTO binds VALUES (?, ?, ?, ?, ?, ?)", values).map(drop)
    }

    fn receipt(&self, vm: Digest) -> Result<Option<Vec<u8>>> {
        self.one("SELECT receipt FROM binds WHERE key = ?", [vm.to_string()], |row| row.get(0))
    }

    fn resume_disk(&self, earlier: Digest, later: Digest) -> Result<bool> {
        let sql = "INSERT INTO resumed_disks VALUES (?, ?) ON CONFLICT DO NOTHING";
        Ok(self.run(sql, [earlier.to_string(), later.to_string()])? == 1)
    }

    fn put_name(&self, row: &NameRow, oldest: Time) -> Result<()> {
        let NameRow { vm, name, owner, unix_millis, expires, registration } = row;
        self.run("DELETE FROM names WHERE unix_millis < ?", [signed(oldest.0.saturating_mul(1000))])?;
        let sql = "INSERT INTO names VALUES (?1, ?2, ?3, ?4, ?5, ?6) ON CONFLICT (vm, name)
                   DO UPDATE SET unix_millis = ?4, expires = ?5, registration = ?6 WHERE unix_millis < ?4";
        let values = params![
            vm.to_string(),
            name.as_str(),
            owner.as_str(),
            signed(*unix_millis),
            signed(expires.0),
            registration
        ];
        self.run(sql, values).map(drop)
    }

    fn names(
        &self,
        owner: &Name,
        name: Option<&Name>,
        now: Time,
        limit: u32,
    ) -> Result<Vec<(Vec<u8>, Vec<u8>)>> {
        let sql = "SELECT registration, receipt FROM names JOIN binds ON key = vm
                   WHERE owner = ?1 AND (?2 IS NULL OR name = ?2) AND expires >= ?3 ORDER BY unix_millis DESC LIMIT ?4";
        self.all(sql, params![owner.as_str(), name.map(Name::as_str), signed(now.0), limit], |row| {
            Ok((row.get(0)?, row.get(1)?))
        })
    }

    fn secret(&self, owner: &Name, name: &SecretName) -> Result<Option<Vec<u8>>> {
        self.one(
            "SELECT value FROM secrets WHERE owner = ? AND name = ?",
            [owner.as_str(), name.as_str()],
            |row| row.get(0),
        )
    }

    fn put_secret(&self, owner: &Name, name: &SecretName, value: &[u8], now: Time) -> Result<()> {
        let values = params![owner.as_str(), name.as_str(), signed(now.0), value];
        self.run("REPLACE INTO secrets VALUES (?, ?, ?, ?)", values).map(drop)
    }

    fn remove_secret(&self, owner: &Name, name: &SecretName) -> Result<bool> {
        Ok(self.run("DELETE FROM secrets WHERE owner = ? AND name = ?", [owner.as_str(), name.as_str()])? > 0)
    }

    fn secret_names(&self, owner: &Name) -> Result<Vec<(SecretName, Time)>> {
        let sql = "SELECT name, changed FROM secrets WHERE owner = ? ORDER BY name";
        self.all(sql, [owner.as_str()], |row| Ok((text(row, 0)?, Time(number(row, 1)?))))
    }

    fn volumes(&self, owner: &Name, name: Option<&Name>) -> Result<Vec<VolumeRow>> {
        let sql =
            "SELECT name, key, record FROM volumes WHERE owner = ? AND name BETWEEN ? AND ? ORDER BY name";
        let (first, last) = name.map_or(("", "~"), |name| (name.as_str(), name.as_str()));
        self.all(sql, [owner.as_str(), first, last], |row| {
            let record = serde_json::from_str(&row.get::<_, String>(2)?).map_err(|e| unreadable(2, e))?;
            Ok(VolumeRow { owner: owner.clone(), name: text(row, 0)?, key: row.get(1)?, record })
        })
    }

    fn put_volume(&self, VolumeRow { owner, name, key, record }: &VolumeRow) -> Result<()> {
        let values = params![owner.as_str(), name.as_str(), key, to_json(record)?];
        self.run("REPLACE INTO volumes VALUES (?, ?, ?, CAST(? AS TEXT))", values).map(drop)
    }

    fn remove_volume(&self, owner: &Name, name: &Name) -> Result<()> {
        self.run("DELETE FROM volumes WHERE owner = ? AND name = ?", [owner.as_str(), name.as_str()])
            .map(drop)
    }

    fn append(&self, Event { time, kind, actor, detail }: &Event) -> Result<()> {
        self.run(
            "INSERT INTO audit (time, kind, actor, detail) VALUES (?, ?, ?, ?)",
            params![signed(time.0), kind, actor, detail],
        )
        .map(drop)
    }

    fn events(&self, after: u64, limit: u32) -> Result<Vec<(u64, Event)>> {
        let sql =
            "SELECT number, time, kind, actor, detail FROM audit WHERE number > ? ORDER BY number LIMIT ?";
        self.all(sql, params![signed(after), limit], |row| {
            Ok((
                number(row, 0)?,
                Event {
                    time: Time(number(row, 1)?),
                    kind: row.get(2)?,
                    actor: row.get(3)?,
                    detail: row.get(4)?,
                },
            ))
        })
    }

    fn last_event(&self) -> Result<u64> {
        Ok(self.one("SELECT coalesce(max(number), 0) FROM audit", [], |row| number(row, 0))?.unwrap_or(0))
    }
}

fn host(row: &Row<'_>) -> rusqlite::Result<HostRow> {
    Ok(HostRow { name: text(row, 0)?, chip: row.get(1)?, address: row.get(2)?, revoked: row.get(3)? })
}

/// A column that holds a value as it is written in tcx's JSON.
fn text<T: DeserializeOwned>(row: &Row<'_>, column: usize) -> rusqlite::Result<T> {
    serde_json::from_value(row.get::<_, Option<String>>(column)?.into()).map_err(|e| unreadable(column, e))
}

fn unreadable(column: usize, error: serde_json::Error) -> rusqlite::Error {
    rusqlite::Error::FromSqlConversionFailure(column, Type::Text, error.into())
}

fn number(row: &Row<'_>, column: usize) -> rusqlite::Result<u64> {
    let value: i64 = row.get(column)?;
    value.try_into().map_err(|_| rusqlite::Error::IntegralValueOutOfRange(column, value))
}

fn signed(value: u64) -> i64 {
    value.try_into().unwrap_or(i64::MAX)
}
