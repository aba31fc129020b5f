//! Data that only a later run of the same workload opens. `docs/formats.md` has its layout.

use tcx_pki::{Result, Secret, random, refusal, require};

const MAGIC: &[u8] = b"tcx-sealed";
const VERSION: u8 = 1;
const SALT: usize = 32;

/// Each is `name:NAME` or `grant:ID`, with a key that the Deploy Service derives from it and the owner.
pub struct Scopes(pub Vec<(String, Secret)>);

impl Scopes {
    /// `to` is a scope, or `grant`.
    pub fn choose(&self, to: Option<&str>) -> Result<(&str, &Secret)> {
        let is_it =
            |scope: &str| to.is_none_or(|to| to == scope || (to == "grant" && scope.starts_with("grant:")));
        let found = self.0.iter().find(|(scope, _)| is_it(scope));
        found.map(|(scope, key)| (scope.as_str(), key)).ok_or_else(|| {
            let own: Vec<_> = self.0.iter().map(|(scope, _)| scope.as_str()).collect();
            refusal!(
                NotGranted,
                "that is for {:?}, and this workload is only {}",
                to.unwrap_or_default(),
                own.join(" and ")
            )
        })
    }

    pub fn seal(&self, to: Option<&str>, data: &[u8]) -> Result<Vec<u8>> {
        let (scope, key) = self.choose(to)?;
        let length = u8::try_from(scope.len()).map_err(|_| refusal!(Internal, "a scope is too long"))?;
        let header = [MAGIC, &[VERSION, length], scope.as_bytes(), &random::<SALT>()].concat();
        Ok([&header[..], &key_of(key, &header).encrypt([0; 12], &[], data)].concat())
    }

    pub fn unseal(&self, sealed: &[u8]) -> Result<Vec<u8>> {
        let malformed =
            || refusal!(Malformed, "that is not sealed data; with curl, send it with --data-binary");
        let Some([version, length, rest @ ..]) = sealed.strip_prefix(MAGIC) else { return Err(malformed()) };
        require!(
            *version == VERSION,
            UnsupportedVersion,
            "the data was sealed in format {version}, and this release reads {VERSION}; upgrade tcx"
        );
        let length = usize::from(*length);
        let (header, encrypted) =
            sealed.split_at_checked(MAGIC.len() + 2 + length + SALT).ok_or_else(malformed)?;
        let key = self.choose(Some(&String::from_utf8_lossy(&rest[..length])))?.1;
        let data = key_of(key, header).decrypt([0; 12], &[], encrypted);
        Ok(data
            .map_err(|_| refusal!(BadSignature, "the data was changed, or is another owner's or domain's"))?
            .to_vec())
    }
}

/// The salt makes it this data's alone, so its one nonce is never used twice.
fn key_of(scopes: &Secret, header: &[u8]) -> Secret {
    scopes.derive("tcx sealed data 1", &[header])
}
