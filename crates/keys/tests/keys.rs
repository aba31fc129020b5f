//! The key service, against OpenSSL's command and against misuse.
#![cfg(test)]

use std::{fs, process::Command};

use proptest::{prelude::*, test_runner::RngSeed};
use tcx_keys::{Answer, Service};
use tcx_pki::{Code, Result, Secret};

struct Bench {
    service: Service,
    dir: tempfile::TempDir,
}

fn service(scopes: &[(&str, u8)]) -> Service {
    Service::new(
        scopes.iter().map(|&(scope, key)| (scope.into(), Secret::from_slice(&[key; 32]).unwrap())).collect(),
    )
}

fn call(service: &mut Service, line: &str, body: &[u8]) -> Result<Vec<u8>> {
    let (method, target) = line.split_once(' ').unwrap();
    let (path, query) = target.split_once('?').unwrap_or((target, ""));
    service.answer(method, path, query, body).map(|answer| match answer {
        Answer::Bytes(bytes) => bytes,
        Answer::Json(json) => json.to_string().into(),
    })
}

impl Bench {
    fn new() -> Self {
        let bench = Self { service: service(&[("name:db", 1)]), dir: tempfile::tempdir().unwrap() };
        fs::write(bench.dir.path().join("text"), [7; 1000]).unwrap();
        bench
    }

    fn openssl(&self, line: &str) -> Vec<u8> {
        let output = Command::new("openssl").args(line.split(' ')).current_dir(&self.dir).output().unwrap();
        assert!(output.status.success(), "{line}: {}", String::from_utf8_lossy(&output.stderr));
        output.stdout
    }

    /// The body is in the file `from`, and the answer goes to `to` too.
    fn ask(&mut self, line: &str, from: &str, to: &str) -> Vec<u8> {
        let answer = call(&mut self.service, line, &fs::read(self.dir.path().join(from)).unwrap()).unwrap();
        fs::write(self.dir.path().join(to), &answer).unwrap();
        answer
    }
}

#[test]
fn openssl_agrees_on_sha256_ecdsa_and_ecdh() {
    let mut bench = Bench::new();
    assert_eq!(bench.ask("POST sha256", "text", "digest"), bench.openssl("dgst -sha256 -binary text"));
    bench.ask("PUT keys/own", "text", "out");
    bench.ask("GET keys/own", "text", "own.pem");
    bench.openssl("pkey -pubin -in own.pem -pubcheck");
    for (line, from) in [("POST keys/own/sign", "text"), ("POST keys/own/sign?input=digest", "digest")] {
        bench.ask(line, from, "signature");
        bench.openssl("dgst -sha256 -verify own.pem -signature signature text");
    }
    bench.openssl("dgst -sha512 -binary -out long text");
    bench.ask("POST keys/own/sign?input=digest", "long", "signature");
    bench.openssl("dgst -sha512 -verify own.pem -signature signature text");

    bench.openssl("ecparam -name prime256v1 -genkey -out peer");
    for form in ["PEM", "DER"] {
        bench.openssl(&format!("pkey -in peer -pubout -outform {form} -out public"));
        let shared = bench.openssl("pkeyutl -derive -inkey peer -peerkey own.pem");
        assert_eq!(bench.ask("POST keys/own/ecdh", "public", "out"), shared);
    }
    // With its parameters before it, and in PKCS#8.
    for secret in [fs::read(bench.dir.path().join("peer")).unwrap(), bench.openssl("pkey -in peer")] {
        bench.service.grant(&"given".parse().unwrap(), Some(&secret)).unwrap();
        assert_eq!(bench.ask("GET keys/given", "text", "out"), bench.openssl("pkey -in peer -pubout"));
    }
    let other = bench.openssl("ecparam -name secp256k1 -genkey");
    assert!(bench.service.grant(&"given".parse().unwrap(), Some(&other)).is_err());
}

/// The command has no GCM, but has both of its halves.
#[test]
fn openssl_agrees_on_aes_gcm() {
    let (mut bench, key, nonce) = (Bench::new(), "0f".repeat(32), "a1".repeat(12));
    bench.service.grant(&"aes".parse().unwrap(), Some(format!("{key}\n").as_bytes())).unwrap();
    let encrypted = bench.ask(&format!("POST keys/aes/encrypt?nonce={nonce}"), "text", "encrypted");
    let counted = bench.openssl(&format!("enc -aes-256-ctr -K {key} -iv {nonce}00000002 -in text"));
    assert_eq!(encrypted[12..1012], counted);
    assert_eq!(bench.ask("POST keys/aes/decrypt", "encrypted", "out"), [7; 1000]);

    let line = format!("POST keys/aes/encrypt?nonce={nonce}&aad={}", "07".repeat(1000));
    let tag =
        format!("mac -binary -cipher AES-256-GCM -macopt hexkey:{key} -macopt hexiv:{nonce} -in text GMAC");
    assert_eq!(call(&mut bench.service, &line, &[]).unwrap()[12..], bench.openssl(&tag));
}

#[test]
fn sealed_data_and_lasting_keys_are_one_workloads() {
    let first = &mut service(&[("name:db", 1), ("grant:a", 2)]);
    let [by_name, by_grant] =
        ["POST seal", "POST seal?to=grant"].map(|line| call(first, line, b"text").unwrap());
    let next = &mut service(&[("name:cache", 3), ("name:db", 1), ("grant:b", 4)]);
    assert_eq!(call(next, "POST unseal", &by_name).unwrap(), b"text");
    assert_eq!(call(next, "POST unseal", &by_grant).unwrap_err().code, Code::NotGranted);
    let stranger = &mut service(&[("name:db", 9)]);
    assert_eq!(call(stranger, "POST unseal", &by_name).unwrap_err().code, Code::BadSignature);
    for at in 0..by_name.len() {
        let mut changed = by_name.clone();
        changed[at] ^= 1;
        assert!(
            call(next, "POST unseal", &changed).is_err()
                && call(next, "POST unseal", &by_name[..at]).is_err()
        );
    }

    let make = |service, line| call(service, line, &[]).unwrap();
    let lasting = "PUT keys/a?lasting=true&to=name:db";
    let own = make(first, lasting);
    assert!(own == make(next, lasting) && own != make(stranger, lasting));
    assert_ne!(call(first, "PUT keys/b", &[]).unwrap(), call(next, "PUT keys/b", &[]).unwrap());
}

#[test]
fn what_was_stored_opens_in_every_release() {
    let service = &mut service(&[("name:db", 1)]);
    let key = String::from_utf8(call(service, "PUT keys/a?lasting=true", &[]).unwrap()).unwrap();
    assert!(key.contains("0493b889c97d9736952fe1ea79f0ed7c9cf1afb34403a0b7c7c85adcbf30ee95c1"), "{key}");
    let sealed = "7463782d7365616c656401076e616d653a6462c2a1203a9b99d47e3d7f4aea07c901dae540c4ed0628c6a45e0fa26f31a894a5\
                  ef489338e6651c9861a094004a00c44e4488331a";
    assert_eq!(call(service, "POST unseal", &hex::decode(sealed).unwrap()).unwrap(), b"text");
}

#[test]
fn misuse_is_refused() {
    let service = &mut service(&[("name:db", 1)]);
    service.grant(&"tls".parse().unwrap(), None).unwrap();
    call(service, "PUT keys/aes?type=aes256", &[]).unwrap();
    let encrypted = call(service, "POST keys/aes/encrypt?aad=01", b"text").unwrap();
    let off_curve = [&[4][..], &[1; 64]].concat();
    for (line, body, code) in [
        ("GET keys/aes", &[][..], Code::Unsupported),
        ("DELETE keys/tls", &[], Code::NotGranted),
        ("PUT keys/tls", &[], Code::NameTaken),
        ("PUT keys/new?type=rsa", &[], Code::Malformed),
        ("PUT keys/new?lasting=true&to=name:web", &[], Code::NotGranted),
        ("POST keys/tls/ecdh", &off_curve, Code::Malformed),
        ("POST keys/tls/ecdh", &[0], Code::Malformed),
        ("POST keys/tls/sign?input=digest", b"short", Code::Malformed),
        ("POST keys/tls/encrypt", &[], Code::Unsupported),
        ("POST keys/aes/encrypt?add=01", &[], Code::Malformed),
        ("POST keys/aes/encrypt?nonce=01", &[], Code::Malformed),
        ("POST keys/aes/decrypt", &encrypted, Code::BadSignature),
        ("POST seal", &vec![0; tcx_keys::MAX_DATA + 1], Code::Malformed),
        ("GET random?bytes=65537", &[], Code::Malformed),
    ] {
        assert_eq!(call(service, line, body).unwrap_err().code, code, "{line}");
    }
    assert!(service.grant(&"half".parse().unwrap(), Some("ab".repeat(16).as_bytes())).is_err());
    let [one, other] = [(); 2].map(|()| call(service, "GET random?bytes=300", &[]).unwrap());
    assert!(one.len() == 300 && one != other);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(8), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn no_request_gives_a_key_away(
        line in "(GET|PUT|POST|DELETE) (seal|unseal|random|keys(/(aes|x)(/(sign|ecdh|encrypt|decrypt))?)?)(\\?(to|aad|type|nonce)=[a-f0-9:]{0,24})?",
        body in prop::collection::vec(any::<u8>(), 0..80),
    ) {
        let service = &mut service(&[("name:db", 0xee)]);
        service.grant(&"aes".parse().unwrap(), Some(&[0xee; 32])).unwrap();
        let answer = call(service, &line, &body).unwrap_or_else(|refusal| refusal.message.into());
        prop_assert!(!answer.windows(16).any(|bytes| bytes == [0xee; 16] || bytes == [b'e'; 16]));
    }
}
