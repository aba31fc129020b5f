//! The C interface, PKCS#11 2.40. Its caller promises that each pointer is null, or valid for the length that
//! goes with it, until the call returns. Every `unsafe` here stands on that promise.

use std::slice;

use cryptoki_sys::*;

use crate::{
    Result, require, service,
    token::{MECHANISMS, Template, token},
};

const SLOT: CK_SLOT_ID = 0;
const VERSION: CK_VERSION = CK_VERSION { major: 2, minor: 40 };

/// A pointer as C passes it. Only the caller makes one, so these methods are sound by its promise.
#[repr(transparent)]
struct Ptr<T>(*mut T);

impl<T> Ptr<T> {
    fn get<'a>(&self) -> Result<&'a T> {
        // SAFETY: see the type.
        unsafe { self.0.as_ref() }.ok_or(CKR_ARGUMENTS_BAD)
    }

    fn all<'a>(&self, count: CK_ULONG) -> Result<&'a [T]> {
        if count == 0 {
            return Ok(&[]);
        }
        require(!self.0.is_null(), CKR_ARGUMENTS_BAD)?;
        // SAFETY: see the type.
        Ok(unsafe { slice::from_raw_parts(self.0, count as usize) })
    }

    fn set(&self, value: T) -> Result<()> {
        self.set_all(&[value])
    }

    /// There must be room for them.
    fn set_all(&self, values: &[T]) -> Result<()> {
        require(!self.0.is_null(), CKR_ARGUMENTS_BAD)?;
        // SAFETY: see the type. Each `T` here is plain data, and `values` is this module's own memory.
        unsafe { self.0.copy_from_nonoverlapping(values.as_ptr(), values.len()) };
        Ok(())
    }

    /// Gives the caller the length. False if that is all that it asked for.
    fn has_room(&self, room: &Ptr<CK_ULONG>, length: usize) -> Result<bool> {
        // It need not be initialised if there is no buffer.
        let fits = self.0.is_null() || *room.get()? >= length as CK_ULONG;
        room.set(length as CK_ULONG)?;
        require(fits, CKR_BUFFER_TOO_SMALL).map(|()| !self.0.is_null())
    }

    fn give(&self, room: &Ptr<CK_ULONG>, values: &[T]) -> Result<()> {
        if self.has_room(room, values.len())? { self.set_all(values) } else { Ok(()) }
    }
}

impl Ptr<CK_ATTRIBUTE> {
    fn template<'a>(&self, count: CK_ULONG) -> Result<Template<'a>> {
        self.all(count)?
            .iter()
            .map(|one| Ok((one.type_, Ptr(one.pValue.cast()).all(one.ulValueLen)?)))
            .collect()
    }
}

impl Ptr<CK_MECHANISM> {
    fn require(&self, wanted: CK_MECHANISM_TYPE) -> Result<()> {
        require(self.get()?.mechanism == wanted, CKR_MECHANISM_INVALID)
    }

    fn parameter<'a, T>(&self) -> Result<&'a T> {
        require(self.get()?.ulParameterLen as usize == size_of::<T>(), CKR_MECHANISM_PARAM_INVALID)?;
        Ptr(self.get()?.pParameter.cast()).get()
    }
}

/// Defines the functions, and the list of them. `unsupported` has the others, each with a stand-in of its arity.
macro_rules! functions {
    (unsupported { $($absent:ident: $stand_in:ident),* } $($name:ident($($argument:ident: $kind:ty),*) $body:block)*) => {
        static FUNCTIONS: CK_FUNCTION_LIST = CK_FUNCTION_LIST {
            version: VERSION,
            C_GetFunctionList: Some(C_GetFunctionList),
            $($absent: Some($stand_in),)*
            $($name: {
                extern "C" fn function($($argument: $kind),*) -> CK_RV {
                    #[allow(clippy::too_many_arguments, reason = "the standard fixes them")]
                    fn body($($argument: $kind),*) -> Result<()> $body
                    body($($argument),*).err().unwrap_or(CKR_OK)
                }
                // SAFETY: the arguments are those of the standard, with `Ptr` for a pointer, which is transparent.
                #[allow(clippy::missing_transmute_annotations)]
                Some(unsafe { std::mem::transmute(function as extern "C" fn($($kind),*) -> CK_RV) })
            },)*
        };
    };
}

macro_rules! stand_ins {
    ($($name:ident<$($kind:ident),*>),*) => {
        $(unsafe extern "C" fn $name<$($kind),*>($(_: $kind),*) -> CK_RV {
            CKR_FUNCTION_NOT_SUPPORTED
        })*
    };
}

stand_ins!(no1<A>, no2<A, B>, no3<A, B, C>, no4<A, B, C, D>, no5<A, B, C, D, E>, no6<A, B, C, D, E, F>, no8<A, B, C, D, E, F, G, H>);

/// # Safety
/// `list` is null, or valid for a write.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn C_GetFunctionList(list: *mut *mut CK_FUNCTION_LIST) -> CK_RV {
    Ptr(list).set((&raw const FUNCTIONS).cast_mut()).err().unwrap_or(CKR_OK)
}

type Bytes = Ptr<u8>;
type Number = Ptr<CK_ULONG>;
type Handle = CK_ULONG;

functions! {
    unsupported {
        C_InitToken: no4, C_InitPIN: no3, C_SetPIN: no5, C_GetOperationState: no3, C_SetOperationState: no5,
        C_CreateObject: no4, C_CopyObject: no5, C_GetObjectSize: no3, C_SetAttributeValue: no4, C_DigestKey: no2,
        C_SignRecoverInit: no3, C_SignRecover: no5, C_VerifyInit: no3, C_Verify: no5, C_VerifyUpdate: no3,
        C_VerifyFinal: no3, C_VerifyRecoverInit: no3, C_VerifyRecover: no5, C_DigestEncryptUpdate: no5,
        C_DecryptDigestUpdate: no5, C_SignEncryptUpdate: no5, C_DecryptVerifyUpdate: no5, C_WrapKey: no6,
        C_UnwrapKey: no8, C_SeedRandom: no3, C_GetFunctionStatus: no1, C_CancelFunction: no1, C_WaitForSlotEvent: no3
    }

    // A child calls it again after a fork, and its handles stay good.
    C_Initialize(_options: Bytes) { Ok(()) }
    C_Finalize(_reserved: Bytes) { token().close(None); Ok(()) }
    C_GetInfo(info: Ptr<CK_INFO>) {
        info.set(CK_INFO { cryptokiVersion: VERSION, manufacturerID: padded("tcx"), libraryDescription: padded("tcx key service"), ..Default::default() })
    }
    C_GetSlotList(with_token: CK_BBOOL, slots: Number, count: Number) {
        slots.give(&count, if with_token == CK_FALSE || service::is_there() { &[SLOT] } else { &[] })
    }
    C_GetSlotInfo(slot: Handle, info: Ptr<CK_SLOT_INFO>) {
        require(slot == SLOT, CKR_SLOT_ID_INVALID)?;
        let (flags, description) = match service::is_there() {
            true => (CKF_TOKEN_PRESENT, "tcx key service"),
            false => (CKF_REMOVABLE_DEVICE, "no key service here; grant it with --key-service"),
        };
        info.set(CK_SLOT_INFO { slotDescription: padded(description), manufacturerID: padded("tcx"), flags, ..Default::default() })
    }
    C_GetTokenInfo(slot: Handle, info: Ptr<CK_TOKEN_INFO>) {
        require(slot == SLOT, CKR_SLOT_ID_INVALID)?;
        require(service::is_there(), CKR_TOKEN_NOT_PRESENT)?;
        let (label, flags) = (padded("tcx"), CKF_RNG | CKF_TOKEN_INITIALIZED);
        info.set(CK_TOKEN_INFO { label, manufacturerID: label, model: padded("agent"), serialNumber: padded("1"), utcTime: padded(""), flags, ..Default::default() })
    }
    C_GetMechanismList(_slot: Handle, list: Number, count: Number) { list.give(&count, &MECHANISMS.map(|(kind, _)| kind)) }
    C_GetMechanismInfo(_slot: Handle, mechanism: CK_MECHANISM_TYPE, info: Ptr<CK_MECHANISM_INFO>) {
        let (_, flags) = MECHANISMS.into_iter().find(|(kind, _)| *kind == mechanism).ok_or(CKR_MECHANISM_INVALID)?;
        // In bytes for AES, and otherwise in bits.
        let size = if matches!(mechanism, CKM_AES_GCM | CKM_AES_KEY_GEN) { 32 } else { 256 };
        info.set(CK_MECHANISM_INFO { ulMinKeySize: size, ulMaxKeySize: size, flags })
    }

    C_OpenSession(slot: Handle, flags: CK_FLAGS, _application: Bytes, _notify: Bytes, session: Number) {
        require(slot == SLOT, CKR_SLOT_ID_INVALID)?;
        session.set(token().open(flags))
    }
    C_CloseSession(session: Handle) { token().session(session)?; token().close(Some(session)); Ok(()) }
    C_CloseAllSessions(_slot: Handle) { token().close(None); Ok(()) }
    C_GetSessionInfo(session: Handle, info: Ptr<CK_SESSION_INFO>) {
        let flags = token().session(session)?.flags;
        let state = if flags & CKF_RW_SESSION == 0 { CKS_RO_USER_FUNCTIONS } else { CKS_RW_USER_FUNCTIONS };
        info.set(CK_SESSION_INFO { slotID: SLOT, state, flags, ulDeviceError: 0 })
    }
    C_Login(session: Handle, _user: CK_USER_TYPE, _pin: Bytes, _length: CK_ULONG) { token().session(session).map(drop) }
    C_Logout(session: Handle) { token().session(session).map(drop) }

    C_FindObjectsInit(session: Handle, template: Ptr<CK_ATTRIBUTE>, count: CK_ULONG) { token().find(session, &template.template(count)?) }
    C_FindObjects(session: Handle, objects: Number, most: CK_ULONG, count: Number) {
        let mut token = token();
        let found = token.session(session)?.found.as_mut().ok_or(CKR_OPERATION_NOT_INITIALIZED)?;
        let next: Vec<_> = found.drain(..found.len().min(most as usize)).collect();
        objects.set_all(&next).and(count.set(next.len() as CK_ULONG))
    }
    C_FindObjectsFinal(session: Handle) { token().session(session)?.found.take().map(drop).ok_or(CKR_OPERATION_NOT_INITIALIZED) }
    C_GetAttributeValue(_session: Handle, object: Handle, template: Ptr<CK_ATTRIBUTE>, count: CK_ULONG) {
        let (object, mut asked, mut outcome) = (token().object(object)?.clone(), template.all(count)?.to_vec(), Ok(()));
        for one in &mut asked {
            let (buffer, length) = (Ptr(one.pValue.cast()), Ptr(&raw mut one.ulValueLen));
            if let Err(failure) = object.attribute(one.type_).and_then(|value| buffer.give(&length, &value)) {
                (one.ulValueLen, outcome) = (CK_UNAVAILABLE_INFORMATION, Err(failure));
            }
        }
        template.set_all(&asked).and(outcome)
    }
    C_DestroyObject(_session: Handle, object: Handle) { token().destroy(object) }

    C_GenerateRandom(_session: Handle, output: Bytes, length: CK_ULONG) {
        let mut bytes = Vec::new();
        while bytes.len() < length as usize {
            bytes.extend(service::call("GET", &format!("random?bytes={}", length.min(1 << 16)), &[])?);
        }
        output.set_all(&bytes[..length as usize])
    }
    C_GenerateKey(_session: Handle, mechanism: Ptr<CK_MECHANISM>, template: Ptr<CK_ATTRIBUTE>, count: CK_ULONG, key: Number) {
        mechanism.require(CKM_AES_KEY_GEN)?;
        key.set(token().generate("aes256", &template.template(count)?)?[0])
    }
    C_GenerateKeyPair(
        _session: Handle, mechanism: Ptr<CK_MECHANISM>, of_public: Ptr<CK_ATTRIBUTE>, public_count: CK_ULONG,
        of_private: Ptr<CK_ATTRIBUTE>, private_count: CK_ULONG, public: Number, private: Number
    ) {
        mechanism.require(CKM_EC_KEY_PAIR_GEN)?;
        let template = [of_public.template(public_count)?, of_private.template(private_count)?].concat();
        let [hidden, shown] = token().generate("p256", &template)?[..] else { return Err(CKR_DEVICE_ERROR) };
        private.set(hidden).and(public.set(shown))
    }
    C_DeriveKey(session: Handle, mechanism: Ptr<CK_MECHANISM>, key: Handle, template: Ptr<CK_ATTRIBUTE>, count: CK_ULONG, shared: Number) {
        mechanism.require(CKM_ECDH1_DERIVE)?;
        let ecdh: &CK_ECDH1_DERIVE_PARAMS = mechanism.parameter()?;
        require(ecdh.kdf == CKD_NULL, CKR_MECHANISM_PARAM_INVALID)?;
        let peer = Ptr(ecdh.pPublicData).all(ecdh.ulPublicDataLen)?;
        shared.set(token().derive(session, key, peer, &template.template(count)?)?)
    }

    C_DigestInit(session: Handle, mechanism: Ptr<CK_MECHANISM>) { begin(session, CKF_DIGEST, &mechanism, CK_INVALID_HANDLE) }
    C_SignInit(session: Handle, mechanism: Ptr<CK_MECHANISM>, key: Handle) { begin(session, CKF_SIGN, &mechanism, key) }
    C_EncryptInit(session: Handle, mechanism: Ptr<CK_MECHANISM>, key: Handle) { begin(session, CKF_ENCRYPT, &mechanism, key) }
    C_DecryptInit(session: Handle, mechanism: Ptr<CK_MECHANISM>, key: Handle) { begin(session, CKF_DECRYPT, &mechanism, key) }

    C_DigestUpdate(session: Handle, part: Bytes, length: CK_ULONG) { add(session, CKF_DIGEST, part.all(length)?) }
    C_SignUpdate(session: Handle, part: Bytes, length: CK_ULONG) { add(session, CKF_SIGN, part.all(length)?) }
    // All of the output comes at the end.
    C_EncryptUpdate(session: Handle, part: Bytes, length: CK_ULONG, output: Bytes, room: Number) {
        if output.has_room(&room, 0)? { add(session, CKF_ENCRYPT, part.all(length)?) } else { Ok(()) }
    }
    C_DecryptUpdate(session: Handle, part: Bytes, length: CK_ULONG, output: Bytes, room: Number) {
        if output.has_room(&room, 0)? { add(session, CKF_DECRYPT, part.all(length)?) } else { Ok(()) }
    }

    C_Digest(session: Handle, input: Bytes, length: CK_ULONG, output: Bytes, room: Number) { finish(session, CKF_DIGEST, input.all(length)?, output, room) }
    C_Sign(session: Handle, input: Bytes, length: CK_ULONG, output: Bytes, room: Number) { finish(session, CKF_SIGN, input.all(length)?, output, room) }
    C_Encrypt(session: Handle, input: Bytes, length: CK_ULONG, output: Bytes, room: Number) { finish(session, CKF_ENCRYPT, input.all(length)?, output, room) }
    C_Decrypt(session: Handle, input: Bytes, length: CK_ULONG, output: Bytes, room: Number) { finish(session, CKF_DECRYPT, input.all(length)?, output, room) }
    C_DigestFinal(session: Handle, output: Bytes, room: Number) { finish(session, CKF_DIGEST, &[], output, room) }
    C_SignFinal(session: Handle, output: Bytes, room: Number) { finish(session, CKF_SIGN, &[], output, room) }
    C_EncryptFinal(session: Handle, output: Bytes, room: Number) { finish(session, CKF_ENCRYPT, &[], output, room) }
    C_DecryptFinal(session: Handle, output: Bytes, room: Number) { finish(session, CKF_DECRYPT, &[], output, room) }
}

fn begin(session: Handle, kind: CK_FLAGS, mechanism: &Ptr<CK_MECHANISM>, key: Handle) -> Result<()> {
    // As in PKCS#11 3.0, none cancels the operation.
    let Ok(&CK_MECHANISM { mechanism: chosen, .. }) = mechanism.get() else {
        return token().end(session, kind).map(drop);
    };
    let mut gcm: [&[u8]; 2] = [&[], &[]];
    if chosen == CKM_AES_GCM {
        let given: &CK_GCM_PARAMS = mechanism.parameter()?;
        require(given.ulTagBits == 128, CKR_MECHANISM_PARAM_INVALID)?;
        gcm = [Ptr(given.pIv).all(given.ulIvLen)?, Ptr(given.pAAD).all(given.ulAADLen)?];
    }
    token().begin(session, (kind, chosen), key, gcm)
}

fn add(session: Handle, kind: CK_FLAGS, part: &[u8]) -> Result<()> {
    token().operation(session, kind).map(|operation| operation.add(part))
}

fn finish(session: Handle, kind: CK_FLAGS, last: &[u8], output: Bytes, room: Number) -> Result<()> {
    let length = token().operation(session, kind)?.length(last.len());
    if !output.has_room(&room, length)? {
        return Ok(());
    }
    // Other threads go on while the service works.
    let mut operation = token().end(session, kind)?;
    operation.add(last);
    output.set_all(&operation.finish()?)
}

fn padded<const N: usize>(text: &str) -> [u8; N] {
    std::array::from_fn(|at| text.as_bytes().get(at).copied().unwrap_or(b' '))
}
