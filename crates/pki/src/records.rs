//! Output that only the owner can read, as lines for the host's log.
//!
//! ```text
//! tcx1 H HEADER            signed by the VM; holds a fresh key, encrypted to the owner
//! tcx1 R NUMBER RECORD     AES-256-GCM of a kind byte and data, with NUMBER as the nonce
//! ```
//!
//! Records are numbered from 0, and the last is of the closing kind.

use serde::{Deserialize, Serialize};

use crate::{
    BoxKey, BoxPublic, Credential, Document, Domain, Name, Refusal, Result, Role, Secret,
    encoding::{self, base64},
    refusal, require,
    statements::Receipt,
};

/// Begins the line in which the shim says why a VM was lost. `kubectl logs` mixes it with the records.
pub const LAST_WORD: &str = "tcx: ";

const MARK: &str = "tcx1 ";
const KEY_CONTEXT: &[u8] = b"tcx v1 log key";

/// Keeps a line under the 16 KiB at which Docker and containerd split one.
const MAX_DATA: usize = 11 * 1024;

const CLOSING: u8 = 0;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Output {
    Stdout = 1,
    Stderr = 2,
}

#[derive(Serialize, Deserialize)]
struct Header {
    version: u32,
    #[serde(with = "base64")]
    receipt: Vec<u8>,
    #[serde(with = "base64")]
    key: Vec<u8>,
    /// Its name in its pod. A pod's containers share one receipt, so nothing else tells their logs apart.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    container: Option<Name>,
}

impl Document for Header {
    const KIND: &'static str = "log header";
    const SIGNER: Role = Role::Vm;
}

/// Ties the boxed key to the VM, so that no other VM can put its own header on these records.
fn key_context(vm: crate::PublicKey) -> Vec<u8> {
    [KEY_CONTEXT, &vm.0].concat()
}

fn nonce(number: u64) -> [u8; 12] {
    let mut nonce = [0; 12];
    nonce[4..].copy_from_slice(&number.to_be_bytes());
    nonce
}

/// Seals one run of a container.
pub struct Writer {
    key: Secret,
    next: u64,
}

impl Writer {
    /// The writer, and the header's line.
    pub fn new(vm: &Credential, receipt: &[u8], owner: &BoxPublic) -> Result<(Self, String)> {
        Self::begin(vm, receipt, owner, None)
    }

    /// The same, with the container's name in the header.
    pub fn for_container(
        vm: &Credential,
        receipt: &[u8],
        owner: &BoxPublic,
        name: &Name,
    ) -> Result<(Self, String)> {
        Self::begin(vm, receipt, owner, Some(name.clone()))
    }

    fn begin(
        vm: &Credential,
        receipt: &[u8],
        owner: &BoxPublic,
        container: Option<Name>,
    ) -> Result<(Self, String)> {
        let key = Secret::random();
        let boxed = owner.seal(&key_context(vm.key.public()), key.expose())?;
        let header = vm.sign(&Header { version: 1, receipt: receipt.to_vec(), key: boxed, container })?;
        Ok((Self { key, next: 0 }, format!("{MARK}H {}\n", encoding::encode(&header))))
    }

    pub fn write(&mut self, output: Output, data: &[u8]) -> String {
        data.chunks(MAX_DATA).map(|chunk| self.record(output as u8, chunk)).collect()
    }

    pub fn close(mut self) -> String {
        self.record(CLOSING, &[])
    }

    fn record(&mut self, kind: u8, data: &[u8]) -> String {
        let number = self.next;
        self.next += 1;
        let sealed = self.key.encrypt(nonce(number), &[], &[&[kind], data].concat());
        format!("{MARK}R {number} {}\n", encoding::encode(&sealed))
    }
}

#[derive(Debug, PartialEq, Eq)]
pub enum Event {
    /// A run begins, in the VM that has this receipt.
    Opened(Box<Receipt>),
    Data(Output, Vec<u8>),
    /// The log is not what the VM wrote.
    Fault(Refusal),
}

struct Run {
    key: Secret,
    next: u64,
    closed: bool,
    container: Option<Name>,
}

/// Opens a log, which may hold several runs one after another.
pub struct Reader {
    domain: Domain,
    owner: Name,
    key: BoxKey,
    earlier_keys: Vec<BoxKey>,
    run: Option<Run>,
    headers: Vec<crate::Digest>,
    /// Containers whose runs had no end yet when another container's began.
    unfinished: Vec<Name>,
}

impl Reader {
    pub fn new(domain: Domain, owner: Name, key: BoxKey) -> Self {
        let (earlier_keys, headers, unfinished) = Default::default();
        Self { domain, owner, key, earlier_keys, run: None, headers, unfinished }
    }

    /// Also opens what was written for the keys that the owner had before.
    #[must_use]
    pub fn with_earlier(self, earlier_keys: Vec<BoxKey>) -> Self {
        Self { earlier_keys, ..self }
    }

    /// Takes one line, which may have a prefix such as a timestamp.
    pub fn line(&mut self, line: &str) -> Vec<Event> {
        let mut events = Vec::new();
        let fields: Vec<&str> =
            line.rsplit_once(MARK).map_or("", |(_, rest)| rest).split_whitespace().collect();
        let result = match fields[..] {
            [] if line.trim().is_empty() => Ok(()),
            ["H", header] => self.header(header, &mut events),
            ["R", number, record] => self.record(number, record, &mut events),
            _ => Err(refusal!(
                BadRecord,
                "the line is not a sealed record: the VM did not write it, or the grant has `--logs host`"
            )),
        };
        events.extend(result.err().map(Event::Fault));
        events
    }

    /// The container of the run that was opened last, if its header names one.
    pub fn container(&self) -> Option<&Name> {
        self.run.as_ref()?.container.as_ref()
    }

    /// Checks that the log ended where the VM ended it.
    pub fn finish(&self) -> Result<()> {
        let run = self.run.as_ref().ok_or_else(|| {
            refusal!(BadRecord, "the input has no log header; give the whole log, from its first line")
        })?;
        if run.closed && self.unfinished.is_empty() { Ok(()) } else { Err(no_end()) }
    }

    fn header(&mut self, text: &str, events: &mut Vec<Event>) -> Result<()> {
        let header = self.domain.open_undated::<Header>(&encoding::decode(text, "the log header")?)?;
        let receipt = self.domain.open_undated::<Receipt>(&header.receipt)?.document;
        require!(
            receipt.vm.signing == header.signer.key,
            BadRecord,
            "the log header holds another VM's receipt"
        );
        require!(
            receipt.owner == self.owner,
            WrongOwner,
            "this log belongs to owner {}, and you are {}",
            receipt.owner,
            self.owner
        );
        require!(!self.headers.contains(&header.digest), BadRecord, "the log header is repeated");
        let open = |key: &BoxKey| key.open(&key_context(header.signer.key), &header.key);
        let key =
            open(&self.key).or_else(|e| self.earlier_keys.iter().find_map(|key| open(key).ok()).ok_or(e));
        let key = Secret::from_slice(&key?)?;

        // `kubectl logs --all-containers` gives one container after another, each as far as it has got.
        let is_cut_off = match (self.run.take().filter(|run| !run.closed), &header.container) {
            (Some(Run { container: Some(last), .. }), Some(_)) => {
                self.unfinished.push(last);
                false
            }
            (open, _) => open.is_some(),
        };
        if is_cut_off || header.container.as_ref().is_some_and(|name| self.unfinished.contains(name)) {
            events.push(Event::Fault(no_end()));
        }
        self.headers.push(header.digest);
        self.run = Some(Run { key, next: 0, closed: false, container: header.container.clone() });
        events.push(Event::Opened(Box::new(receipt)));
        Ok(())
    }

    fn record(&mut self, number: &str, text: &str, events: &mut Vec<Event>) -> Result<()> {
        let run = self
            .run
            .as_mut()
            .ok_or_else(|| refusal!(BadRecord, "a record comes before any header that you can open"))?;
        let forged = || refusal!(BadRecord, "a record is forged or damaged");
        let number: u64 = number.parse().map_err(|_| forged())?;
        let sealed = encoding::decode(text, "a record").map_err(|_| forged())?;
        let plain = run.key.decrypt(nonce(number), &[], &sealed).map_err(|_| forged())?;
        require!(number >= run.next, BadRecord, "record {number} is repeated or out of order");
        if number > run.next {
            events.push(Event::Fault(refusal!(
                BadRecord,
                "records {} to {} are missing or out of order",
                run.next,
                number - 1
            )));
        }
        run.next = number.saturating_add(1);
        match plain.split_first() {
            Some((&CLOSING, _)) => run.closed = true,
            Some((1, data)) => events.push(Event::Data(Output::Stdout, data.to_vec())),
            Some((2, data)) => events.push(Event::Data(Output::Stderr, data.to_vec())),
            _ => return Err(refusal!(UnsupportedVersion, "record {number} is of a later kind; upgrade tcx")),
        }
        Ok(())
    }
}

fn no_end() -> Refusal {
    refusal!(
        BadRecord,
        "the log has no closing record: the container is still running, or it crashed, or the log was cut off"
    )
}
