//! Signatures that have been found good. The same few chains and receipts come with every connection.
//!
//! Only the arithmetic is remembered: roles, dates and revocation are judged each time.

use std::sync::{Mutex, PoisonError};

use ring::signature::{ED25519, UnparsedPublicKey};

use crate::{Digest, PublicKey};

/// Each has the place that its first byte gives, so strangers can push others out and never fill memory.
static GOOD: Mutex<[Option<Digest>; 256]> = Mutex::new([None; 256]);

pub fn is_good(key: &PublicKey, message: &[u8], signature: &[u8]) -> bool {
    // With the first two of fixed lengths, no other three give the same bytes.
    let Ok(signature) = <&[u8; 64]>::try_from(signature) else { return false };
    let name = Digest::of(&[&key.0[..], signature, message].concat());
    let (place, good) = (usize::from(name.0[0]), || GOOD.lock().unwrap_or_else(PoisonError::into_inner));
    if good()[place] == Some(name) {
        return true;
    }
    let is_good = UnparsedPublicKey::new(&ED25519, key.0).verify(message, signature).is_ok();
    if is_good {
        good()[place] = Some(name);
    }
    is_good
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::SigningKey;

    #[test]
    fn a_good_signature_vouches_for_no_other_key_message_or_signature() {
        let (signer, other) = (SigningKey::generate(), SigningKey::generate().public());
        let (key, signature) = (signer.public(), rcgen::SigningKey::sign(&signer, b"ab").unwrap());
        let mut changed = signature.clone();
        changed[0] ^= 1;
        // The second time, each verdict could come from memory.
        for _ in 0..2 {
            assert!(is_good(&key, b"ab", &signature));
            assert!(!is_good(&other, b"ab", &signature) && !is_good(&key, b"ac", &signature));
            assert!(
                !is_good(&key, b"ab", &changed) && !is_good(&key, b"b", &[&signature[..], b"a"].concat())
            );
            assert!((0..2000u32).all(|number| !is_good(&key, &number.to_be_bytes(), &[0xff; 64])));
        }
    }
}
