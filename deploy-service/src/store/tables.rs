//! The SQL, which both databases take.

use serde::Serialize;
use tcx_evidence::Reference;
use tcx_pki::{Digest, Name, Result, Scope, Time, encoding::to_json};
use tcx_policy::secrets::SecretName;

use super::{
    BindRow, CredentialRow, Event, FleetTokenRow, GrantFilter, GrantRow, GrantedImage, HostRow, HostStatus,
    NameRow, ReferenceRow, Repeated, Restore, ServedNameRow, Settings, Tables, TokenRow, VolumeRow,
    sql::{Row, Sql, Value, values},
};

const HOSTS: &str = "SELECT name, chip, address, revoked FROM hosts";

pub struct Rows<'a>(pub &'a dyn Sql);

impl Rows<'_> {
    fn run(&self, sql: &str, params: &[Value]) -> Result<()> {
        self.0.query(sql, params).map(drop)
    }

    fn all<T>(&self, sql: &str, params: &[Value], read: impl Fn(&Row) -> Result<T>) -> Result<Vec<T>> {
        self.0.query(sql, params)?.iter().map(read).collect()
    }

    fn one<T>(&self, sql: &str, params: &[Value], read: impl Fn(&Row) -> Result<T>) -> Result<Option<T>> {
        Ok(self.all(sql, params, read)?.pop())
    }

    fn exists(&self, sql: &str, params: &[Value]) -> Result<bool> {
        Ok(!self.0.query(sql, params)?.is_empty())
    }

    /// Inserts a row, or replaces the one that has its key. Both lists of columns are as in SQL.
    fn put(&self, table: &str, key: &str, rest: &str, params: &[Value]) -> Result<()> {
        let updates: Vec<_> =
            rest.split(", ").map(|column| format!("{column} = excluded.{column}")).collect();
        let (places, updates) = (places(params.len()), updates.join(", "));
        let sql = format!(
            "INSERT INTO {table} ({key}, {rest}) VALUES ({places}) ON CONFLICT ({key}) DO UPDATE SET {updates}"
        );
        self.run(&sql, params)
    }
}

impl Tables for Rows<'_> {
    fn sql(&self) -> &dyn Sql {
        self.0
    }

    fn settings(&self) -> Result<Option<Settings>> {
        self.one("SELECT address, acceptance, authority FROM settings", &[], |row| {
            Ok(Settings { address: row.text(0)?, acceptance: row.json(1)?, authority: row.bytes(2)? })
        })
    }

    fn put_settings(&self, Settings { address, acceptance, authority }: &Settings) -> Result<()> {
        let row = values![1u32, &address[..], json(acceptance)?, &authority[..]];
        self.put("settings", "only_row", "address, acceptance, authority", row)
    }

    fn restore(&self) -> Result<Option<Restore>> {
        self.one("SELECT backed_up, restored, is_confirmed FROM restore", &[], |row| {
            Ok(Restore { backed_up: row.time(0)?, restored: row.time(1)?, is_confirmed: row.flag(2)? })
        })
    }

    fn put_restore(&self, &Restore { backed_up, restored, is_confirmed }: &Restore) -> Result<()> {
        let row = values![1u32, backed_up, restored, is_confirmed];
        self.put("restore", "only_row", "backed_up, restored, is_confirmed", row)
    }

    fn references(&self) -> Result<Vec<ReferenceRow>> {
        self.all(
            "SELECT release, platform, role, measurement FROM reference_values ORDER BY rowid",
            &[],
            |row| {
                let reference =
                    Reference { platform: row.text(1)?, role: row.text(2)?, measurement: row.text(3)? };
                Ok(ReferenceRow { release: row.text(0)?, reference })
            },
        )
    }

    fn put_reference(&self, ReferenceRow { release, reference }: &ReferenceRow) -> Result<()> {
        let Reference { platform, role, measurement } = reference;
        self.run(
            "INSERT INTO reference_values VALUES (?1, ?2, ?3, ?4) ON CONFLICT DO NOTHING",
            values![&release[..], platform.to_string(), role.to_string(), measurement.to_string()],
        )
    }

    fn remove_references(&self, release: &str) -> Result<usize> {
        Ok(self
            .0
            .query("DELETE FROM reference_values WHERE release = ?1 RETURNING 1", values![release])?
            .len())
    }

    fn put_token(&self, digest: Digest, TokenRow { member, name, expires }: &TokenRow) -> Result<()> {
        self.put(
            "tokens",
            "digest",
            "member, name, expires",
            values![digest, member.to_string(), name, *expires],
        )
    }

    fn take_token(&self, digest: Digest) -> Result<Option<TokenRow>> {
        self.one(
            "DELETE FROM tokens WHERE digest = ?1 RETURNING member, name, expires",
            values![digest],
            |row| Ok(TokenRow { member: row.text(0)?, name: row.text(1)?, expires: row.time(2)? }),
        )
    }

    fn has_token_for(&self, host: &Name, now: Time) -> Result<bool> {
        self.exists(
            "SELECT 1 FROM tokens WHERE member = 'host' AND name = ?1 AND expires > ?2",
            values![host, now],
        )
    }

    fn fleet_token(&self, digest: Digest) -> Result<Option<FleetTokenRow>> {
        self.one(
            "SELECT prefix, remaining, expires FROM fleet_tokens WHERE digest = ?1",
            values![digest],
            |row| {
                Ok(FleetTokenRow { prefix: row.text(0)?, remaining: row.number(1)?, expires: row.time(2)? })
            },
        )
    }

    fn put_fleet_token(&self, digest: Digest, row: &FleetTokenRow) -> Result<()> {
        let row = values![&row.prefix, digest, row.remaining, row.expires];
        self.put("fleet_tokens", "prefix", "digest, remaining, expires", row)
    }

    fn has_owner(&self, name: &Name) -> Result<bool> {
        self.exists("SELECT 1 FROM owners WHERE name = ?1", values![name])
    }

    fn put_owner(&self, name: &Name, key: Digest) -> Result<()> {
        self.put("owners", "name", "key", values![name, key])
    }

    fn owners(&self) -> Result<Vec<Name>> {
        self.all("SELECT name FROM owners ORDER BY name", &[], |row| row.text(0))
    }

    fn owner_key(&self, name: &Name) -> Result<Option<Digest>> {
        self.one("SELECT key FROM owners WHERE name = ?1", values![name], |row| row.text(0))
    }

    fn retire_key(&self, owner: &Name, key: Digest, successor: Digest) -> Result<()> {
        self.put("retired_keys", "owner, key", "successor", values![owner, key, successor])
    }

    fn reinstate_key(&self, owner: &Name, key: Digest) -> Result<()> {
        self.run("DELETE FROM retired_keys WHERE owner = ?1 AND key = ?2", values![owner, key])
    }

    fn successor(&self, owner: &Name, key: Digest) -> Result<Option<Digest>> {
        let sql = "SELECT successor FROM retired_keys WHERE owner = ?1 AND key = ?2";
        self.one(sql, values![owner, key], |row| row.text(0))
    }

    fn retired_keys(&self, owner: &Name) -> Result<Vec<Digest>> {
        self.all("SELECT key FROM retired_keys WHERE owner = ?1 ORDER BY key", values![owner], |row| {
            row.text(0)
        })
    }

    fn credentials(&self, owner: &Name, key: Option<Digest>) -> Result<Vec<CredentialRow>> {
        let sql = "SELECT key, name, powers, created, expires, revoked FROM credentials
                   WHERE owner = ?1 AND key BETWEEN ?2 AND ?3 ORDER BY created, name";
        self.all(
            sql,
            values![owner, key.unwrap_or(Digest([0; 32])), key.unwrap_or(Digest([0xff; 32]))],
            |row| {
                Ok(CredentialRow {
                    key: row.text(0)?,
                    scope: Scope::parse(&row.text::<String>(1)?, &row.text::<String>(2)?)?,
                    created: row.time(3)?,
                    expires: row.time(4)?,
                    revoked: row.flag(5)?,
                })
            },
        )
    }

    fn put_credential(&self, owner: &Name, row: &CredentialRow) -> Result<()> {
        let CredentialRow { key, scope, created, expires, revoked } = row;
        let row = values![owner, *key, &scope.name, scope.listed(), *created, *expires, *revoked];
        self.put("credentials", "owner, key", "name, powers, created, expires, revoked", row)
    }

    fn origins(&self, owner: &Name, image: Digest) -> Result<Vec<(String, String)>> {
        let sql = "SELECT digest, origin FROM origins WHERE owner = ?1 AND image = ?2 ORDER BY digest";
        self.all(sql, values![owner, image], |row| Ok((row.text(0)?, row.text(1)?)))
    }

    fn put_origin(&self, owner: &Name, image: Digest, digest: &str, origin: &str) -> Result<()> {
        self.put("origins", "owner, image, digest", "origin", values![owner, image, digest, origin])
    }

    fn served_name(&self, name: &str) -> Result<Option<ServedNameRow>> {
        self.one("SELECT owner, expires, challenge FROM served_names WHERE name = ?1", values![name], |row| {
            Ok(ServedNameRow { owner: row.text(0)?, expires: row.time(1)?, challenge: row.text(2)? })
        })
    }

    fn put_served_name(&self, name: &str, row: &ServedNameRow) -> Result<()> {
        let row = values![name, &row.owner, row.expires, row.challenge];
        self.put("served_names", "name", "owner, expires, challenge", row)
    }

    fn acme_key(&self, owner: &Name) -> Result<Option<Vec<u8>>> {
        self.one("SELECT key FROM acme_accounts WHERE owner = ?1", values![owner], |row| row.bytes(0))
    }

    fn put_acme_key(&self, owner: &Name, key: &[u8]) -> Result<()> {
        self.put("acme_accounts", "owner", "key", values![owner, key])
    }

    fn hosts(&self) -> Result<Vec<HostRow>> {
        self.all(&format!("{HOSTS} ORDER BY name"), &[], host)
    }

    fn host(&self, name: &Name) -> Result<Option<HostRow>> {
        self.one(&format!("{HOSTS} WHERE name = ?1"), values![name], host)
    }

    fn host_with_chip(&self, chip: &str) -> Result<Option<HostRow>> {
        self.one(&format!("{HOSTS} WHERE chip = ?1"), values![chip], host)
    }

    fn put_host(&self, HostRow { name, chip, address, revoked }: &HostRow) -> Result<()> {
        self.put(
            "hosts",
            "name",
            "chip, address, revoked",
            values![name, chip.as_deref(), &address[..], *revoked],
        )
    }

    fn host_status(&self, name: &Name) -> Result<HostStatus> {
        let status =
            self.one("SELECT record FROM host_status WHERE name = ?1", values![name], |row| row.json(0));
        Ok(status?.unwrap_or_default())
    }

    fn host_statuses(&self) -> Result<Vec<(HostRow, HostStatus)>> {
        let sql = "SELECT name, chip, address, revoked, coalesce(record, '{}')
                   FROM hosts LEFT JOIN host_status USING (name) ORDER BY name";
        self.all(sql, &[], |row| Ok((host(row)?, row.json(4)?)))
    }

    fn put_host_status(&self, name: &Name, status: &HostStatus) -> Result<()> {
        self.put("host_status", "name", "record", values![name, json(status)?])
    }

    fn host_evidence(&self, name: &Name) -> Result<Option<(Time, Vec<u8>)>> {
        let sql = "SELECT time, evidence FROM host_evidence WHERE name = ?1";
        self.one(sql, values![name], |row| Ok((row.time(0)?, row.bytes(1)?)))
    }

    fn put_host_evidence(&self, name: &Name, time: Time, evidence: &[u8]) -> Result<()> {
        self.put("host_evidence", "name", "time, evidence", values![name, time, evidence])
    }

    fn put_root_vm(&self, key: Digest, host: &Name, expires: Time, now: Time) -> Result<()> {
        self.run("DELETE FROM root_vms WHERE expires < ?1", values![now])?;
        self.put("root_vms", "key", "host, expires", values![key, host, expires])
    }

    fn root_vms(&self, now: Time) -> Result<Vec<Digest>> {
        let sql = "SELECT key FROM root_vms JOIN hosts ON name = host WHERE expires >= ?1 AND revoked = 0 ORDER BY key";
        self.all(sql, values![now], |row| row.text(0))
    }

    fn grants(&self, filter: GrantFilter<'_>, limit: u32) -> Result<Vec<GrantRow>> {
        // Each condition is written only when it is set, so that its index is used.
        let sql = format!(
            "SELECT id, owner, envelope, revoked, changed, (SELECT count(*) FROM binds WHERE grant_id = id AND mode = 'granted')
             FROM grants WHERE id >= ?1 AND id < ?1 || 'g' AND id > ?2 AND {} AND {} ORDER BY id LIMIT ?5",
            if filter.owner.is_some() { "owner = ?3" } else { "CAST(?3 AS TEXT) IS NULL" },
            if filter.image.is_some() { "id IN (SELECT grant_id FROM granted_images WHERE image = ?4)" } else { "CAST(?4 AS TEXT) IS NULL" },
        );
        let images = |id: Digest| {
            let sql = "SELECT image, reference, key FROM granted_images WHERE grant_id = ?1 ORDER BY image";
            self.all(sql, values![id], |row| {
                Ok(GrantedImage { id: row.text(0)?, reference: row.text(1)?, key: row.optional_bytes(2)? })
            })
        };
        self.all(&sql, values![filter.id_prefix, filter.id_after, filter.owner, filter.image, limit], |row| {
            Ok(GrantRow {
                id: row.text(0)?,
                owner: row.text(1)?,
                envelope: row.bytes(2)?,
                images: images(row.text(0)?)?,
                revoked: row.flag(3)?,
                changed: row.time(4)?,
                binds: row.number(5)?,
            })
        })
    }

    fn put_grant(&self, grant: &GrantRow) -> Result<()> {
        let sql = "INSERT INTO grants VALUES (?1, ?2, ?3, ?4, ?5) ON CONFLICT (id) DO UPDATE SET envelope = ?3, revoked = ?4, changed = ?5";
        self.run(sql, values![grant.id, &grant.owner, &grant.envelope[..], grant.revoked, grant.changed])?;
        grant.images.iter().try_for_each(|image| {
            let row = values![grant.id, image.id, &image.reference[..], image.key.as_deref()];
            self.put("granted_images", "grant_id, image", "reference, key", row)
        })
    }

    fn earlier_bind(
        &self,
        nonce: &[u8; 32],
        key: Digest,
        launch: Option<[u8; 32]>,
    ) -> Result<Option<Repeated>> {
        Ok(if self.exists("SELECT 1 FROM binds WHERE nonce = ?1", values![&nonce[..]])? {
            Some(Repeated::Nonce)
        } else if self.exists("SELECT 1 FROM binds WHERE key = ?1", values![key])? {
            Some(Repeated::Key)
        } else {
            let launch = launch.as_ref().map(|launch| &launch[..]);
            self.exists("SELECT 1 FROM binds WHERE launch = ?1", values![launch])?.then_some(Repeated::Launch)
        })
    }

    fn put_bind(&self, BindRow { key, launch, nonce, grant, mode, receipt }: &BindRow) -> Result<()> {
        let launch = launch.as_ref().map(|launch| &launch[..]);
        let row = values![*key, launch, &nonce[..], *grant, mode.to_string(), &receipt[..]];
        self.run("INSERT INTO binds VALUES (?1, ?2, ?3, ?4, ?5, ?6)", row)
    }

    fn receipt(&self, vm: Digest) -> Result<Option<Vec<u8>>> {
        self.one("SELECT receipt FROM binds WHERE key = ?1", values![vm], |row| row.bytes(0))
    }

    fn answer(&self, vm: Digest, nonce: &[u8; 32], oldest: Time) -> Result<Option<Vec<u8>>> {
        let sql =
            "SELECT binding FROM answers JOIN binds ON key = vm WHERE vm = ?1 AND nonce = ?2 AND time >= ?3";
        self.one(sql, values![vm, &nonce[..], oldest], |row| row.bytes(0))
    }

    fn put_answer(&self, vm: Digest, binding: &[u8], now: Time, oldest: Time) -> Result<()> {
        self.run("DELETE FROM answers WHERE time < ?1", values![oldest])?;
        self.run("INSERT INTO answers VALUES (?1, ?2, ?3)", values![vm, now, binding])
    }

    fn resume_disk(&self, earlier: Digest, later: Digest) -> Result<bool> {
        let sql = "INSERT INTO resumed_disks VALUES (?1, ?2) ON CONFLICT DO NOTHING RETURNING 1";
        self.exists(sql, values![earlier, later])
    }

    fn put_name(&self, row: &NameRow, oldest: Time) -> Result<()> {
        let NameRow { vm, name, owner, unix_millis, expires, registration } = row;
        self.run("DELETE FROM names WHERE unix_millis < ?1", values![oldest.0.saturating_mul(1000)])?;
        let sql = "INSERT INTO names VALUES (?1, ?2, ?3, ?4, ?5, ?6) ON CONFLICT (vm, name)
                   DO UPDATE SET unix_millis = ?4, expires = ?5, registration = ?6 WHERE names.unix_millis < ?4";
        self.run(sql, values![*vm, name, owner, *unix_millis, *expires, &registration[..]])
    }

    fn names(
        &self,
        owner: &Name,
        name: Option<&Name>,
        now: Time,
        limit: u32,
    ) -> Result<Vec<(Vec<u8>, Vec<u8>)>> {
        let sql = "SELECT registration, receipt FROM names JOIN binds ON key = vm
                   WHERE owner = ?1 AND (name = ?2 OR ?2 IS NULL) AND expires >= ?3 ORDER BY unix_millis DESC LIMIT ?4";
        self.all(sql, values![owner, name, now, limit], |row| Ok((row.bytes(0)?, row.bytes(1)?)))
    }

    fn secret(&self, owner: &Name, name: &SecretName) -> Result<Option<Vec<u8>>> {
        let sql = "SELECT value FROM secrets WHERE owner = ?1 AND name = ?2";
        self.one(sql, values![owner, name.as_str()], |row| row.bytes(0))
    }

    fn put_secret(&self, owner: &Name, name: &SecretName, value: &[u8], now: Time) -> Result<()> {
        self.put("secrets", "owner, name", "changed, value", values![owner, name.as_str(), now, value])
    }

    fn remove_secret(&self, owner: &Name, name: &SecretName) -> Result<bool> {
        self.exists(
            "DELETE FROM secrets WHERE owner = ?1 AND name = ?2 RETURNING 1",
            values![owner, name.as_str()],
        )
    }

    fn secret_names(&self, owner: &Name) -> Result<Vec<(SecretName, Time)>> {
        let sql = "SELECT name, changed FROM secrets WHERE owner = ?1 ORDER BY name";
        self.all(sql, values![owner], |row| Ok((row.text(0)?, row.time(1)?)))
    }

    fn volume_owners(&self) -> Result<Vec<Name>> {
        self.all("SELECT DISTINCT owner FROM volumes", &[], |row| row.text(0))
    }

    fn volumes(&self, owner: &Name, name: Option<&Name>) -> Result<Vec<VolumeRow>> {
        let sql =
            "SELECT name, key, record FROM volumes WHERE owner = ?1 AND name BETWEEN ?2 AND ?3 ORDER BY name";
        let (first, last) = name.map_or(("", "~"), |name| (name.as_str(), name.as_str()));
        self.all(sql, values![owner, first, last], |row| {
            Ok(VolumeRow {
                owner: owner.clone(),
                name: row.text(0)?,
                key: row.bytes(1)?,
                record: row.json(2)?,
            })
        })
    }

    fn put_volume(&self, VolumeRow { owner, name, key, record }: &VolumeRow) -> Result<()> {
        self.put("volumes", "owner, name", "key, record", values![owner, name, &key[..], json(record)?])
    }

    fn remove_volume(&self, owner: &Name, name: &Name) -> Result<()> {
        self.run("DELETE FROM volumes WHERE owner = ?1 AND name = ?2", values![owner, name])
    }

    fn append(&self, Event { time, kind, actor, detail }: &Event) -> Result<()> {
        let sql =
            "INSERT INTO audit VALUES ((SELECT coalesce(max(number), 0) + 1 FROM audit), ?1, ?2, ?3, ?4)";
        self.run(sql, values![*time, &kind[..], &actor[..], &detail[..]])
    }

    fn events(&self, after: u64, limit: u32) -> Result<Vec<(u64, Event)>> {
        let sql =
            "SELECT number, time, kind, actor, detail FROM audit WHERE number > ?1 ORDER BY number LIMIT ?2";
        self.all(sql, values![after, limit], |row| {
            let event =
                Event { time: row.time(1)?, kind: row.text(2)?, actor: row.text(3)?, detail: row.text(4)? };
            Ok((row.number(0)?, event))
        })
    }

    fn last_event(&self) -> Result<u64> {
        Ok(self.one("SELECT coalesce(max(number), 0) FROM audit", &[], |row| row.number(0))?.unwrap_or(0))
    }
}

/// `?1, ?2, …`
pub fn places(count: usize) -> String {
    (1..=count).map(|number| format!("?{number}")).collect::<Vec<_>>().join(", ")
}

fn host(row: &Row) -> Result<HostRow> {
    Ok(HostRow { name: row.text(0)?, chip: row.text(1)?, address: row.text(2)?, revoked: row.flag(3)? })
}

fn json(value: &impl Serialize) -> Result<String> {
    Ok(String::from_utf8_lossy(&to_json(value)?).into_owned())
}
