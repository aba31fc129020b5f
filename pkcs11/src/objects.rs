//! The service's keys as PKCS#11 sees them. A key's name is both its label and its id.

use cryptoki_sys::*;

use crate::{Result, service::Key};

/// The curve's object identifier, in DER.
pub const P256: &[u8] = &[0x06, 0x08, 0x2a, 0x86, 0x48, 0xce, 0x3d, 0x03, 0x01, 0x07];
/// What makes a point an OCTET STRING.
pub const POINT_HEAD: &[u8] = &[0x04, 65];

#[derive(Clone, PartialEq)]
pub enum Object {
    /// A private key or an AES key.
    Hidden(Key),
    Public(Key),
    /// The outcome of ECDH, which lasts as long as this session.
    Shared(CK_SESSION_HANDLE, Vec<u8>),
}

impl Object {
    pub fn all_of(key: Key) -> impl Iterator<Item = Self> {
        let public = key.point.is_some().then(|| Self::Public(key.clone()));
        [Self::Hidden(key)].into_iter().chain(public)
    }

    pub fn attribute(&self, kind: CK_ATTRIBUTE_TYPE) -> Result<Vec<u8>> {
        let (number, flag) =
            (|value: CK_ULONG| Ok(value.to_ne_bytes().into()), |value: bool| Ok(vec![value.into()]));
        let (key, is_hidden) = match (self, kind) {
            (Self::Hidden(key), _) => (key, true),
            (Self::Public(key), _) => (key, false),
            (Self::Shared(..), CKA_CLASS) => return number(CKO_SECRET_KEY),
            (Self::Shared(..), CKA_KEY_TYPE) => return number(CKK_GENERIC_SECRET),
            (Self::Shared(_, value), CKA_VALUE) => return Ok(value.clone()),
            (Self::Shared(_, value), CKA_VALUE_LEN) => return number(value.len() as CK_ULONG),
            (Self::Shared(..), CKA_TOKEN | CKA_PRIVATE | CKA_SENSITIVE) => return flag(false),
            (Self::Shared(..), CKA_EXTRACTABLE) => return flag(true),
            (Self::Shared(..), _) => return Err(CKR_ATTRIBUTE_TYPE_INVALID),
        };
        match (kind, &key.point) {
            (CKA_CLASS, None) => number(CKO_SECRET_KEY),
            (CKA_CLASS, Some(_)) => number(if is_hidden { CKO_PRIVATE_KEY } else { CKO_PUBLIC_KEY }),
            (CKA_KEY_TYPE, point) => number(if point.is_some() { CKK_EC } else { CKK_AES }),
            (CKA_LABEL | CKA_ID, _) => Ok(key.name.clone().into()),
            (CKA_TOKEN, _) => flag(true),
            (CKA_SIGN | CKA_DERIVE, point) => flag(is_hidden && point.is_some()),
            (CKA_ENCRYPT | CKA_DECRYPT, point) => flag(point.is_none()),
            (CKA_SENSITIVE | CKA_ALWAYS_SENSITIVE | CKA_NEVER_EXTRACTABLE, _) if is_hidden => flag(true),
            (CKA_EXTRACTABLE | CKA_ALWAYS_AUTHENTICATE, _) if is_hidden => flag(false),
            (
                CKA_PRIVATE | CKA_MODIFIABLE | CKA_COPYABLE | CKA_LOCAL | CKA_VERIFY | CKA_WRAP | CKA_UNWRAP,
                _,
            ) => flag(false),
            (CKA_SIGN_RECOVER | CKA_VERIFY_RECOVER, _) => flag(false),
            (CKA_VALUE, _) if is_hidden => Err(CKR_ATTRIBUTE_SENSITIVE),
            (CKA_VALUE_LEN, None) => number(32),
            (CKA_EC_PARAMS, Some(_)) => Ok(P256.into()),
            (CKA_EC_POINT, Some(point)) => Ok([POINT_HEAD, point].concat()),
            _ => Err(CKR_ATTRIBUTE_TYPE_INVALID),
        }
    }
}
