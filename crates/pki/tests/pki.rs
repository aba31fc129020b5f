//! Chains, envelopes, tokens and sealed records.
#![cfg(test)]

use std::sync::LazyLock;

use proptest::{prelude::*, sample::Index, test_runner::RngSeed};
use tcx_pki::{
    records::{Event, Output, Reader, Writer},
    statements::{Mode, Receipt, RootVmList, SignedTime},
    *,
};

const ALWAYS: Validity = Validity { from: Time(100), until: Time(200) };
const NOW: Time = Time(150);

static ROOT: LazyLock<Credential> = LazyLock::new(|| Credential::new_root(ALWAYS).unwrap());

fn subject(role: Role) -> Subject {
    Subject::new(role, "alice".parse().unwrap())
}

fn credential_in(root: &Credential, role: Role) -> Credential {
    role.issuer().map_or_else(
        || root.clone(),
        |issuer| credential_in(root, issuer).delegate(&subject(role), ALWAYS).unwrap(),
    )
}

fn credential(role: Role) -> Credential {
    credential_in(&ROOT, role)
}

fn code<T: std::fmt::Debug>(result: Result<T>) -> Code {
    result.unwrap_err().code
}

#[test]
fn a_certificate_passes_in_its_own_role_alone() {
    for role in &Role::ALL[1..] {
        let chain = credential(*role).chain;
        for used_as in Role::ALL {
            assert_eq!(
                ROOT.domain.verify(&chain, used_as, NOW).is_ok(),
                used_as == *role,
                "{role} as {used_as}"
            );
        }
    }
}

#[test]
fn only_a_roles_own_issuer_can_certify_it() {
    for issuer in Role::ALL {
        for role in &Role::ALL[1..] {
            let chain =
                credential(issuer).issue(&subject(*role), SigningKey::generate().public(), ALWAYS).unwrap();
            assert_eq!(
                ROOT.domain.verify(&chain, *role, NOW).is_ok(),
                role.issuer() == Some(issuer),
                "{issuer} issued {role}"
            );
        }
    }
}

#[test]
fn a_chain_is_one_domains_and_as_short_lived_as_its_shortest_link() {
    let other = Credential::new_root(ALWAYS).unwrap();
    assert_eq!(
        code(ROOT.domain.verify(&credential_in(&other, Role::Owner).chain, Role::Owner, NOW)),
        Code::WrongDomain
    );
    assert_eq!(code(Domain::from_der(&credential(Role::OwnerCa).chain[0])), Code::BadCertificate);
    // It names this domain, and another root signed it.
    let forged = Credential { domain: ROOT.domain.clone(), ..other }
        .delegate(&subject(Role::Service), ALWAYS)
        .unwrap();
    assert_eq!(code(ROOT.domain.verify(&forged.chain, Role::Service, NOW)), Code::BadCertificate);

    let vm = credential(Role::RootVm)
        .delegate(&subject(Role::Vm), Validity { from: Time(0), until: Time(900) })
        .unwrap();
    let is_valid = |at| ROOT.domain.verify(&vm.chain, Role::Vm, Time(at)).is_ok();
    assert_eq!([99, 100, 200, 201].map(is_valid), [false, true, true, false]);
}

#[test]
fn a_document_needs_its_signer_kind_and_version() {
    let (service, list) =
        (credential(Role::Service), RootVmList { version: 1, number: 1, expires: NOW, keys: Vec::new() });
    let open = |bytes: Vec<u8>| ROOT.domain.open::<RootVmList>(&bytes, NOW);
    open(service.sign(&list).unwrap()).unwrap();
    let unverified = Envelope::parse(&service.sign(&list).unwrap()).unwrap().unverified::<SignedTime>();
    assert!(unverified.unwrap_err().message.contains("another kind"));
    assert_eq!(code(open(credential(Role::Owner).sign(&list).unwrap())), Code::WrongRole);
    assert_eq!(
        code(open(service.sign(&SignedTime { version: 1, nonce: [0; 32], unix_millis: 0 }).unwrap())),
        Code::BadSignature
    );
    assert_eq!(
        code(open(service.sign(&RootVmList { version: 2, ..list.clone() }).unwrap())),
        Code::UnsupportedVersion
    );
    assert_eq!(
        code(ROOT.domain.open::<RootVmList>(&service.sign(&list).unwrap(), Time(201))),
        Code::ExpiredCertificate
    );
}

#[test]
fn a_list_vouches_for_its_root_vms_until_it_expires() {
    let peer = |vm: Credential| ROOT.domain.verify(&vm.chain, Role::Vm, NOW).unwrap();
    let (vm, other) = (peer(credential(Role::Vm)), peer(credential(Role::Vm)));
    let list =
        RootVmList { version: 1, number: 1, expires: NOW, keys: vec![vm.issuer.as_ref().unwrap().key.id()] };
    list.vouch_for_vm(&vm, NOW).unwrap();
    assert_eq!(code(list.vouch_for_vm(&other, NOW)), Code::InvalidRootVm);
    assert_eq!(code(list.vouch_for_vm(&vm, Time(151))), Code::InvalidRootVm);
}

static LOG_SEED: LazyLock<Secret> = LazyLock::new(Secret::random);

fn receipt_of(vm: &Credential, owner: &str) -> Vec<u8> {
    let zero = Digest([0; 32]);
    let receipt = Receipt {
        names: Vec::new(),
        version: 1,
        vm: GuestKey { signing: vm.key.public(), encryption: BoxPublic([0; 32]) },
        nonce: [0; 32],
        owner: owner.parse().unwrap(),
        grant: zero,
        images: Vec::new(),
        mode: Mode::Granted,
        host: "one".parse().unwrap(),
        time: NOW,
        keys: zero,
    };
    credential(Role::Service).sign(&receipt).unwrap()
}

/// The lines of a VM that wrote `parts`, under a receipt for `owner` and the key of `vm`.
fn log_of(vm: &Credential, writer: &Credential, owner: &str, parts: &[&[u8]]) -> Vec<String> {
    let (mut writer, mut text) =
        Writer::new(writer, &receipt_of(vm, owner), &BoxKey::from_seed(&LOG_SEED).public()).unwrap();
    parts.iter().for_each(|part| text += &writer.write(Output::Stdout, part));
    (text + &writer.close()).lines().map(String::from).collect()
}

fn log(parts: &[&[u8]]) -> Vec<String> {
    let vm = credential(Role::Vm);
    log_of(&vm, &vm, "alice", parts)
}

/// The output, if nothing at all is wrong.
fn read(lines: &[String]) -> Result<Vec<u8>> {
    let mut reader = Reader::new(ROOT.domain.clone(), "alice".parse().unwrap(), BoxKey::from_seed(&LOG_SEED));
    let mut output = Vec::new();
    for event in lines.iter().flat_map(|line| reader.line(line)).collect::<Vec<_>>() {
        match event {
            Event::Fault(fault) => return Err(fault),
            Event::Data(_, data) => output.extend(data),
            Event::Opened(_) => {}
        }
    }
    reader.finish().map(|()| output)
}

#[test]
fn a_log_reads_back_through_docker() {
    let long = vec![0xff; 40_000];
    let lines = [log(&[b"one\n", &long]), log(&[b"two"])].concat();
    assert!(lines.iter().all(|line| line.len() < 16 * 1024));
    let stamped: Vec<_> = lines.iter().map(|line| format!("2030-01-01T00:00:00Z {line}\r\n")).collect();
    assert_eq!(read(&stamped).unwrap(), [&b"one\n"[..], &long, b"two"].concat());
}

#[test]
fn every_forged_dropped_repeated_reordered_or_cut_off_record_shows() {
    let (lines, other) = (log(&[b"a", b"b", b"c"]), log(&[b"a", b"b", b"c"]));
    assert_eq!(read(&lines).unwrap(), b"abc");
    let shows = |change: &dyn Fn(&mut Vec<String>)| {
        let mut changed = lines.clone();
        change(&mut changed);
        assert!(read(&changed).is_err(), "{changed:?}");
    };
    for at in 0..lines.len() {
        shows(&|lines| drop(lines.remove(at)));
        shows(&|lines| lines.truncate(at));
        shows(&|lines| lines.insert(at, "forged".into()));
        shows(&|lines| lines[at] = other[at].clone());
        for to in 0..=lines.len() {
            shows(&|lines| lines.insert(to, lines[at].clone()));
        }
        for to in 0..at {
            shows(&|lines| lines.swap(at, to));
        }
    }
    shows(&|lines| lines.extend(lines.clone()));
    shows(&|lines| drop(lines.splice(4.., other.clone())));
}

#[test]
fn a_log_is_one_vms_and_one_owners() {
    let vm = credential(Role::Vm);
    assert_eq!(code(read(&log_of(&vm, &credential(Role::Vm), "alice", &[]))), Code::BadRecord);
    assert_eq!(code(read(&log_of(&vm, &vm, "mallory", &[]))), Code::WrongOwner);
}

#[test]
fn a_header_names_the_container_of_its_run_or_none() {
    let (vm, key, name) = (credential(Role::Vm), BoxKey::from_seed(&LOG_SEED), "web".parse().unwrap());
    let (_, named) = Writer::for_container(&vm, &receipt_of(&vm, "alice"), &key.public(), &name).unwrap();
    let mut reader = Reader::new(ROOT.domain.clone(), "alice".parse().unwrap(), key);
    assert!(matches!(reader.line(&named)[..], [Event::Opened(_)]));
    assert_eq!(reader.container(), Some(&name));
    assert!(matches!(reader.line(&log(&[])[0])[..], [Event::Fault(_), Event::Opened(_)]));
    assert_eq!(reader.container(), None);
}

#[test]
fn only_another_containers_run_may_follow_one_that_has_no_end() {
    let (vm, key) = (credential(Role::Vm), BoxKey::from_seed(&LOG_SEED));
    let header = |name: &str| {
        Writer::for_container(&vm, &receipt_of(&vm, "alice"), &key.public(), &name.parse().unwrap())
            .unwrap()
            .1
    };
    for names in [&["web", "web"][..], &["web", "proxy", "web"]] {
        let mut reader =
            Reader::new(ROOT.domain.clone(), "alice".parse().unwrap(), BoxKey::from_seed(&LOG_SEED));
        let (last, first) = names.split_last().unwrap();
        assert!(first.iter().all(|name| matches!(reader.line(&header(name))[..], [Event::Opened(_)])));
        assert!(reader.finish().is_err());
        assert!(matches!(reader.line(&header(last))[..], [Event::Fault(_), Event::Opened(_)]));
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::with_cases(300) })]

    #[test]
    fn a_changed_certificate_never_says_anything_else(link: Index, at: Index, bit in 0..8u8) {
        let mut chain = credential(Role::Vm).chain;
        let genuine = ROOT.domain.verify(&chain, Role::Vm, NOW).unwrap();
        let certificate = link.get_mut(&mut chain);
        *at.get_mut(certificate) ^= 1u8 << bit;
        prop_assert!(ROOT.domain.verify(&chain, Role::Vm, NOW).ok().is_none_or(|peer| peer == genuine));
    }

    #[test]
    fn a_changed_envelope_never_says_anything_else(at: Index, byte: u8, cut: bool) {
        let mut bytes = credential(Role::Service).sign(&SignedTime { version: 1, nonce: [1; 32], unix_millis: 150_000 }).unwrap();
        if cut { bytes.truncate(at.index(bytes.len())) } else { *at.get_mut(&mut bytes) = byte }
        prop_assert!(SignedTime::open(&ROOT.domain, &bytes, &[1; 32]).ok().is_none_or(|time| time.unix_millis == 150_000));
    }

    #[test]
    fn a_token_survives_pasting(address in "[a-z.]{1,30}:[0-9]{1,5}", margin in "[ \r\n]{0,3}", junk in "(tcx1\\.)?\\PC{0,80}") {
        let token = Token { domain: Digest(random()), secret: Secret::random(), address };
        let read: Token = format!("{margin}{}{margin}", *token.expose()).parse().unwrap();
        prop_assert_eq!((read.domain, read.secret.expose(), &read.address), (token.domain, token.secret.expose(), &token.address));
        prop_assert_eq!(code(junk.parse::<Token>()), Code::BadToken);
    }

    #[test]
    fn a_name_cannot_leave_its_place_in_an_identity(text in "[a-zA-Z0-9./_ é-]{0,12}") {
        if let Ok(name) = text.parse::<Name>() {
            let issued = ROOT.issue(&Subject::new(Role::Service, name.clone()), ROOT.key.public(), ALWAYS).unwrap();
            prop_assert_eq!(ROOT.domain.verify(&issued, Role::Service, NOW).unwrap().subject.name, name);
        }
    }

    #[test]
    fn no_stray_line_passes_in_a_log(line in "(tcx1 [HR] )?[0-9]{0,21} ?[!-~]{1,60}") {
        let mut lines = log(&[b"a"]);
        lines.insert(1, line);
        prop_assert!(read(&lines).is_err());
    }
}
