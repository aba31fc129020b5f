//! Sessions, the operations that are under way in them, and the handles of objects.

use std::{
    collections::BTreeMap,
    sync::{Mutex, MutexGuard, PoisonError},
};

use cryptoki_sys::*;

use crate::{
    Result,
    objects::{Object, P256, POINT_HEAD},
    require,
    service::{self, Key},
};

/// With what each is for.
pub const MECHANISMS: [(CK_MECHANISM_TYPE, CK_FLAGS); 7] = [
    (CKM_SHA256, CKF_DIGEST),
    (CKM_EC_KEY_PAIR_GEN, CKF_GENERATE_KEY_PAIR | CURVE),
    (CKM_ECDSA, CKF_SIGN | CURVE),
    (CKM_ECDSA_SHA256, CKF_SIGN | CURVE),
    (CKM_ECDH1_DERIVE, CKF_DERIVE | CURVE),
    (CKM_AES_KEY_GEN, CKF_GENERATE),
    (CKM_AES_GCM, CKF_ENCRYPT | CKF_DECRYPT),
];
const CURVE: CK_FLAGS = CKF_EC_F_P | CKF_EC_OID | CKF_EC_UNCOMPRESS;
const NONCE: usize = 12;
const TAG: usize = 16;

pub type Template<'a> = Vec<(CK_ATTRIBUTE_TYPE, &'a [u8])>;

pub struct Token {
    sessions: BTreeMap<CK_SESSION_HANDLE, Session>,
    objects: BTreeMap<CK_OBJECT_HANDLE, Object>,
    last_handle: CK_ULONG,
}

#[derive(Default)]
pub struct Session {
    pub flags: CK_FLAGS,
    pub found: Option<Vec<CK_OBJECT_HANDLE>>,
    /// By the flag of its kind, such as `CKF_SIGN`.
    operations: BTreeMap<CK_FLAGS, Operation>,
}

/// One request, whose body is still coming.
pub struct Operation {
    kind: CK_FLAGS,
    route: String,
    body: Vec<u8>,
}

pub fn token() -> MutexGuard<'static, Token> {
    static TOKEN: Mutex<Token> =
        Mutex::new(Token { sessions: BTreeMap::new(), objects: BTreeMap::new(), last_handle: 0 });
    TOKEN.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Token {
    pub fn open(&mut self, flags: CK_FLAGS) -> CK_SESSION_HANDLE {
        self.last_handle += 1;
        self.sessions.insert(self.last_handle, Session { flags, ..Session::default() });
        self.last_handle
    }

    /// With none, it closes all.
    pub fn close(&mut self, session: Option<CK_SESSION_HANDLE>) {
        let stays = |other: &CK_SESSION_HANDLE| session.is_some_and(|closed| closed != *other);
        self.sessions.retain(|handle, _| stays(handle));
        self.objects.retain(|_, object| !matches!(object, Object::Shared(own, _) if !stays(own)));
    }

    pub fn session(&mut self, handle: CK_SESSION_HANDLE) -> Result<&mut Session> {
        self.sessions.get_mut(&handle).ok_or(CKR_SESSION_HANDLE_INVALID)
    }

    pub fn object(&self, handle: CK_OBJECT_HANDLE) -> Result<&Object> {
        self.objects.get(&handle).ok_or(CKR_OBJECT_HANDLE_INVALID)
    }

    pub fn find(&mut self, session: CK_SESSION_HANDLE, template: &Template<'_>) -> Result<()> {
        require(self.session(session)?.found.is_none(), CKR_OPERATION_ACTIVE)?;
        let matches = |object: &Object| {
            template.iter().all(|&(kind, value)| object.attribute(kind).is_ok_and(|own| own == value))
        };
        let objects = service::keys()?.into_iter().flat_map(Object::all_of).filter(matches);
        let found = objects.map(|object| self.handle_of(object)).collect();
        self.session(session)?.found = Some(found);
        Ok(())
    }

    pub fn destroy(&mut self, handle: CK_OBJECT_HANDLE) -> Result<()> {
        if let Object::Hidden(key) = self.object(handle)? {
            service::call("DELETE", &format!("keys/{}", key.name), &[])?;
        }
        self.objects.remove(&handle);
        Ok(())
    }

    /// The handles of the hidden key, and then of any public one. With no label it gets a random name.
    pub fn generate(&mut self, kind: &str, template: &Template<'_>) -> Result<Vec<CK_OBJECT_HANDLE>> {
        let mut name = None;
        for &(attribute, value) in template {
            match attribute {
                CKA_LABEL if !value.is_empty() => name = Some(String::from_utf8_lossy(value).into()),
                CKA_EC_PARAMS => require(value == P256, CKR_CURVE_NOT_SUPPORTED)?,
                CKA_VALUE_LEN => require(value == (32 as CK_ULONG).to_ne_bytes(), CKR_KEY_SIZE_RANGE)?,
                CKA_EXTRACTABLE => require(value == [CK_FALSE], CKR_ATTRIBUTE_VALUE_INVALID)?,
                _ => {}
            }
        }
        let name = name.map_or_else(|| service::call("GET", "random?bytes=16", &[]).map(hex::encode), Ok)?;
        Ok(Object::all_of(service::generate(&name, kind)?).map(|object| self.handle_of(object)).collect())
    }

    pub fn derive(
        &mut self,
        session: CK_SESSION_HANDLE,
        key: CK_OBJECT_HANDLE,
        peer: &[u8],
        template: &Template<'_>,
    ) -> Result<CK_OBJECT_HANDLE> {
        self.session(session)?;
        // It lies in this process's memory, whatever is asked for.
        let is_hidden = template.contains(&(CKA_SENSITIVE, &[CK_TRUE]))
            || template.contains(&(CKA_EXTRACTABLE, &[CK_FALSE]));
        require(!is_hidden, CKR_TEMPLATE_INCONSISTENT)?;
        let peer = peer.strip_prefix(POINT_HEAD).filter(|point| point.len() == 65).unwrap_or(peer);
        let shared = service::call("POST", &format!("keys/{}/ecdh", self.hidden(key)?.name), peer)?;
        self.last_handle += 1;
        self.objects.insert(self.last_handle, Object::Shared(session, shared));
        Ok(self.last_handle)
    }

    /// `gcm` has the nonce and the associated data.
    pub fn begin(
        &mut self,
        session: CK_SESSION_HANDLE,
        (kind, mechanism): (CK_FLAGS, CK_MECHANISM_TYPE),
        key: CK_OBJECT_HANDLE,
        gcm: [&[u8]; 2],
    ) -> Result<()> {
        require(
            MECHANISMS.iter().any(|&(known, kinds)| known == mechanism && kinds & kind != 0),
            CKR_MECHANISM_INVALID,
        )?;
        require(mechanism != CKM_AES_GCM || gcm[0].len() == NONCE, CKR_MECHANISM_PARAM_INVALID)?;
        let [nonce, associated] = gcm.map(hex::encode);
        let with_key = |rest: &str| Ok::<_, CK_RV>(format!("keys/{}/{rest}", self.hidden(key)?.name));
        let (route, body) = match (kind, mechanism) {
            (CKF_SIGN, CKM_ECDSA) => (with_key("sign?format=raw&input=digest")?, Vec::new()),
            (CKF_SIGN, _) => (with_key("sign?format=raw")?, Vec::new()),
            (CKF_ENCRYPT, _) => (with_key(&format!("encrypt?nonce={nonce}&aad={associated}"))?, Vec::new()),
            (CKF_DECRYPT, _) => (with_key(&format!("decrypt?aad={associated}"))?, gcm[0].into()),
            _ => ("sha256".into(), Vec::new()),
        };
        let operations = &mut self.session(session)?.operations;
        require(!operations.contains_key(&kind), CKR_OPERATION_ACTIVE)?;
        operations.insert(kind, Operation { kind, route, body });
        Ok(())
    }

    pub fn operation(&mut self, session: CK_SESSION_HANDLE, kind: CK_FLAGS) -> Result<&mut Operation> {
        self.session(session)?.operations.get_mut(&kind).ok_or(CKR_OPERATION_NOT_INITIALIZED)
    }

    pub fn end(&mut self, session: CK_SESSION_HANDLE, kind: CK_FLAGS) -> Result<Operation> {
        self.session(session)?.operations.remove(&kind).ok_or(CKR_OPERATION_NOT_INITIALIZED)
    }

    fn hidden(&self, handle: CK_OBJECT_HANDLE) -> Result<&Key> {
        let Some(Object::Hidden(key)) = self.objects.get(&handle) else { return Err(CKR_KEY_HANDLE_INVALID) };
        Ok(key)
    }

    fn handle_of(&mut self, object: Object) -> CK_OBJECT_HANDLE {
        if let Some((handle, _)) = self.objects.iter().find(|(_, known)| **known == object) {
            return *handle;
        }
        self.last_handle += 1;
        self.objects.insert(self.last_handle, object);
        self.last_handle
    }
}

impl Operation {
    pub fn add(&mut self, part: &[u8]) {
        self.body.extend_from_slice(part);
    }

    /// Of its output, after `more` bytes of input.
    pub fn length(&self, more: usize) -> usize {
        match self.kind {
            CKF_SIGN => 64,
            CKF_ENCRYPT => self.body.len() + more + TAG,
            CKF_DECRYPT => (self.body.len() + more).saturating_sub(NONCE + TAG),
            _ => 32,
        }
    }

    pub fn finish(self) -> Result<Vec<u8>> {
        let mut output = service::call("POST", &self.route, &self.body)?;
        let surplus = if self.kind == CKF_ENCRYPT { NONCE } else { 0 };
        require(output.len() == self.length(0) + surplus, CKR_DEVICE_ERROR)?;
        Ok(output.split_off(surplus))
    }
}
