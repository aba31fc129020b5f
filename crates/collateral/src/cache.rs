//! A host's collateral: from its bundle or its disk if it can be, and otherwise fetched once.

use std::{fs, io::Write, path::PathBuf, time::Duration};

use tcx_pki::{Result, Time, encoding::to_json, refusal};
use tempfile::NamedTempFile;
use tokio::sync::Mutex;

use crate::{Bundle, Failure, Item, Need, Vendors};

/// A revocation reaches an honest host within this time.
const REFRESH: Duration = Duration::from_secs(24 * 3600);
/// AMD answers the same request about once in ten seconds.
const SHORTEST_PAUSE: Duration = Duration::from_secs(11);
const LONGEST_PAUSE: Duration = Duration::from_secs(600);
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(24 * 3600);

pub struct Cache {
    file: PathBuf,
    /// Read at each use, so that it can be replaced while the host runs.
    bundle: Option<PathBuf>,
    /// `None` at a site with no network.
    vendors: Option<Vendors>,
    /// Held during a fetch, so that callers who need the same item share it.
    state: Mutex<State>,
}

struct State {
    kept: Bundle,
    setback: Option<Setback>,
}

/// No request is made before `until`.
struct Setback {
    reason: String,
    pause: Duration,
    until: Time,
}

impl Cache {
    pub fn open(file: PathBuf, bundle: Option<PathBuf>, vendors: Option<Vendors>) -> Result<Self> {
        // Whatever is wrong with the cache, it can be fetched again.
        let kept = fs::read(&file).ok().and_then(|json| Bundle::parse(&json).ok()).unwrap_or_default();
        let cache = Self { file, bundle, vendors, state: Mutex::new(State { kept, setback: None }) };
        cache.bundle().map(|_| cache)
    }

    /// With `only_known`, an item that was never fetched is not fetched now.
    pub async fn get(&self, need: &Need, now: Time, only_known: bool) -> Result<Item> {
        let mut state = self.state.lock().await;
        let known = [self.bundle()?.get(need), state.kept.get(need)]
            .into_iter()
            .flatten()
            .max_by_key(|item| item.fetched)
            .cloned();
        let usable = known.clone().filter(|item| now < item.expires);
        // A VCEK never changes.
        if let Some(item) =
            usable.as_ref().filter(|item| matches!(need, Need::Vcek(..)) || now < item.fetched.plus(REFRESH))
        {
            return Ok(item.clone());
        }
        let reason = match (&self.vendors, &state.setback) {
            (None, _) => "this host is set to fetch none".into(),
            _ if only_known && known.is_none() => "it is not this host's".into(),
            (_, Some(setback)) if now < setback.until => setback.describe(),
            (Some(vendors), _) => match vendors.fetch(need, now).await {
                Ok(item) if now < item.expires => {
                    self.keep(&mut state, need, item.clone(), now);
                    return Ok(item);
                }
                Ok(item) => state.set_back(
                    refusal!(Unavailable, "what the service gave ended at {}", item.expires).into(),
                    now,
                ),
                Err(failure) => state.set_back(failure, now),
            },
        };
        usable.ok_or_else(|| {
            refusal!(
                MissingCollateral,
                "the host has no current {need}: {reason}; or give it a bundle from `tcx collateral {need}`"
            )
        })
    }

    fn bundle(&self) -> Result<Bundle> {
        let Some(path) = &self.bundle else { return Ok(Bundle::default()) };
        let json = fs::read(path).map_err(|e| refusal!(NotFound, "{e}; make it with `tcx collateral`"));
        json.and_then(|json| Bundle::parse(&json)).map_err(|e| e.context(path.display()))
    }

    fn keep(&self, state: &mut State, need: &Need, item: Item, now: Time) {
        state.setback = None;
        state.kept.items.insert(need.to_string(), item);
        state.kept.items.retain(|_, item| now < item.expires.plus(REFRESH * 365));
        let save = || -> Result<(), Failure> {
            let mut file = NamedTempFile::new_in(self.file.parent().unwrap_or(&self.file))?;
            file.write_all(&to_json(&state.kept)?)?;
            Ok(file.persist(&self.file).map(drop)?)
        };
        if let Err(Failure { reason, .. }) = save() {
            tracing::warn!("cannot write {}: {reason}", self.file.display());
        }
    }
}

impl State {
    fn set_back(&mut self, Failure { reason, retry_after }: Failure, now: Time) -> String {
        let pause =
            self.setback.as_ref().map_or(SHORTEST_PAUSE, |earlier| LONGEST_PAUSE.min(earlier.pause * 2));
        let until = now.plus(retry_after.unwrap_or_default().clamp(pause, LONGEST_RETRY_AFTER));
        let description = self.setback.insert(Setback { reason, pause, until }).describe();
        tracing::warn!("cannot fetch collateral: {description}");
        description
    }
}

impl Setback {
    fn describe(&self) -> String {
        format!("{}, and the next try is at {}", self.reason, self.until)
    }
}
